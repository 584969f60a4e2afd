# Written by `trueup plan`, which overwrites any edit.
version: 2
sources:
- name: trueup
  schema: '{{ target.schema }}'
  description: The tables and rollups that Trueup keeps in ClickHouse. A plain SELECT on any is right.
  tables:
  - name: video_views
    identifier: video_views
    description: 'One viewer watching one video. A paused view is updated when it resumes.


      The current rows of public.video_views in app. Today and the 90 days before are kept. Grain: one row for each
      id.'
    config:
      meta:
        dagster:
          asset_key:
          - clickhouse
          - video_views
      loaded_at_field: toDateTime64(`started_at`, 0, 'UTC')
      freshness:
        warn_after:
          count: 2
          period: day
    columns:
    - name: id
      description: The view.
      data_type: UUID
    - name: customer_id
      description: The customer whose video it is.
      data_type: Int32
    - name: viewer_id
      description: Who watched.
      data_type: Int64
    - name: state
      description: playing, paused or ended.
      data_type: String
    - name: operating_system
      description: The viewer's operating system.
      data_type: String
    - name: country
      description: The viewer's country, as an ISO code.
      data_type: String
    - name: started_at
      description: When the viewer pressed play.
      data_type: DateTime64(6, 'UTC')
    - name: startup_ms
      description: Milliseconds to the first frame. NULL if it never came.
      data_type: Nullable(Int32)
    - name: rebuffer_ms
      description: Milliseconds spent stalled.
      data_type: Int32
    - name: watch_ms
      description: Milliseconds watched.
      data_type: Int64
    - name: player_name
      description: 'Dimension: the name of the player.'
      data_type: Nullable(String)
    - name: player_vendor
      description: 'Dimension: the vendor of the player.'
      data_type: Nullable(String)
    - name: player_version
      description: 'Dimension: the version of the player.'
      data_type: Nullable(String)
    - name: player_kind
      description: 'Dimension: the kind of the player.'
      data_type: Nullable(String)
    - name: player_region
      description: 'Dimension: the region of the player.'
      data_type: Nullable(String)
    - name: player_tier
      description: 'Dimension: the tier of the player.'
      data_type: Nullable(String)
    - name: player_language
      description: 'Dimension: the language of the player.'
      data_type: Nullable(String)
    - name: player_mode
      description: 'Dimension: the mode of the player.'
      data_type: Nullable(String)
    - name: player_requests
      description: 'Metric: requests of the player during the view.'
      data_type: Nullable(Int32)
    - name: player_errors
      description: 'Metric: errors of the player during the view.'
      data_type: Nullable(Int32)
    - name: player_retries
      description: 'Metric: retries of the player during the view.'
      data_type: Nullable(Int32)
    - name: player_switches
      description: 'Metric: switches of the player during the view.'
      data_type: Nullable(Int32)
    - name: player_bytes
      description: 'Metric: bytes of the player during the view.'
      data_type: Nullable(Int32)
    - name: player_setup_ms
      description: 'Metric: setup_ms of the player during the view.'
      data_type: Nullable(Int32)
    - name: player_wait_ms
      description: 'Metric: wait_ms of the player during the view.'
      data_type: Nullable(Int32)
    - name: player_peak_ms
      description: 'Metric: peak_ms of the player during the view.'
      data_type: Nullable(Int32)
    - name: device_name
      description: 'Dimension: the name of the device.'
      data_type: Nullable(String)
    - name: device_vendor
      description: 'Dimension: the vendor of the device.'
      data_type: Nullable(String)
    - name: device_version
      description: 'Dimension: the version of the device.'
      data_type: Nullable(String)
    - name: device_kind
      description: 'Dimension: the kind of the device.'
      data_type: Nullable(String)
    - name: device_region
      description: 'Dimension: the region of the device.'
      data_type: Nullable(String)
    - name: device_tier
      description: 'Dimension: the tier of the device.'
      data_type: Nullable(String)
    - name: device_language
      description: 'Dimension: the language of the device.'
      data_type: Nullable(String)
    - name: device_mode
      description: 'Dimension: the mode of the device.'
      data_type: Nullable(String)
    - name: device_requests
      description: 'Metric: requests of the device during the view.'
      data_type: Nullable(Int32)
    - name: device_errors
      description: 'Metric: errors of the device during the view.'
      data_type: Nullable(Int32)
    - name: device_retries
      description: 'Metric: retries of the device during the view.'
      data_type: Nullable(Int32)
    - name: device_switches
      description: 'Metric: switches of the device during the view.'
      data_type: Nullable(Int32)
    - name: device_bytes
      description: 'Metric: bytes of the device during the view.'
      data_type: Nullable(Int32)
    - name: device_setup_ms
      description: 'Metric: setup_ms of the device during the view.'
      data_type: Nullable(Int32)
    - name: device_wait_ms
      description: 'Metric: wait_ms of the device during the view.'
      data_type: Nullable(Int32)
    - name: device_peak_ms
      description: 'Metric: peak_ms of the device during the view.'
      data_type: Nullable(Int32)
    - name: browser_name
      description: 'Dimension: the name of the browser.'
      data_type: Nullable(String)
    - name: browser_vendor
      description: 'Dimension: the vendor of the browser.'
      data_type: Nullable(String)
    - name: browser_version
      description: 'Dimension: the version of the browser.'
      data_type: Nullable(String)
    - name: browser_kind
      description: 'Dimension: the kind of the browser.'
      data_type: Nullable(String)
    - name: browser_region
      description: 'Dimension: the region of the browser.'
      data_type: Nullable(String)
    - name: browser_tier
      description: 'Dimension: the tier of the browser.'
      data_type: Nullable(String)
    - name: browser_language
      description: 'Dimension: the language of the browser.'
      data_type: Nullable(String)
    - name: browser_mode
      description: 'Dimension: the mode of the browser.'
      data_type: Nullable(String)
    - name: browser_requests
      description: 'Metric: requests of the browser during the view.'
      data_type: Nullable(Int32)
    - name: browser_errors
      description: 'Metric: errors of the browser during the view.'
      data_type: Nullable(Int32)
    - name: browser_retries
      description: 'Metric: retries of the browser during the view.'
      data_type: Nullable(Int32)
    - name: browser_switches
      description: 'Metric: switches of the browser during the view.'
      data_type: Nullable(Int32)
    - name: browser_bytes
      description: 'Metric: bytes of the browser during the view.'
      data_type: Nullable(Int32)
    - name: browser_setup_ms
      description: 'Metric: setup_ms of the browser during the view.'
      data_type: Nullable(Int32)
    - name: browser_wait_ms
      description: 'Metric: wait_ms of the browser during the view.'
      data_type: Nullable(Int32)
    - name: browser_peak_ms
      description: 'Metric: peak_ms of the browser during the view.'
      data_type: Nullable(Int32)
    - name: network_name
      description: 'Dimension: the name of the network.'
      data_type: Nullable(String)
    - name: network_vendor
      description: 'Dimension: the vendor of the network.'
      data_type: Nullable(String)
    - name: network_version
      description: 'Dimension: the version of the network.'
      data_type: Nullable(String)
    - name: network_kind
      description: 'Dimension: the kind of the network.'
      data_type: Nullable(String)
    - name: network_region
      description: 'Dimension: the region of the network.'
      data_type: Nullable(String)
    - name: network_tier
      description: 'Dimension: the tier of the network.'
      data_type: Nullable(String)
    - name: network_language
      description: 'Dimension: the language of the network.'
      data_type: Nullable(String)
    - name: network_mode
      description: 'Dimension: the mode of the network.'
      data_type: Nullable(String)
    - name: network_requests
      description: 'Metric: requests of the network during the view.'
      data_type: Nullable(Int32)
    - name: network_errors
      description: 'Metric: errors of the network during the view.'
      data_type: Nullable(Int32)
    - name: network_retries
      description: 'Metric: retries of the network during the view.'
      data_type: Nullable(Int32)
    - name: network_switches
      description: 'Metric: switches of the network during the view.'
      data_type: Nullable(Int32)
    - name: network_bytes
      description: 'Metric: bytes of the network during the view.'
      data_type: Nullable(Int32)
    - name: network_setup_ms
      description: 'Metric: setup_ms of the network during the view.'
      data_type: Nullable(Int32)
    - name: network_wait_ms
      description: 'Metric: wait_ms of the network during the view.'
      data_type: Nullable(Int32)
    - name: network_peak_ms
      description: 'Metric: peak_ms of the network during the view.'
      data_type: Nullable(Int32)
    - name: cdn_name
      description: 'Dimension: the name of the cdn.'
      data_type: Nullable(String)
    - name: cdn_vendor
      description: 'Dimension: the vendor of the cdn.'
      data_type: Nullable(String)
    - name: cdn_version
      description: 'Dimension: the version of the cdn.'
      data_type: Nullable(String)
    - name: cdn_kind
      description: 'Dimension: the kind of the cdn.'
      data_type: Nullable(String)
    - name: cdn_region
      description: 'Dimension: the region of the cdn.'
      data_type: Nullable(String)
    - name: cdn_tier
      description: 'Dimension: the tier of the cdn.'
      data_type: Nullable(String)
    - name: cdn_language
      description: 'Dimension: the language of the cdn.'
      data_type: Nullable(String)
    - name: cdn_mode
      description: 'Dimension: the mode of the cdn.'
      data_type: Nullable(String)
    - name: cdn_requests
      description: 'Metric: requests of the cdn during the view.'
      data_type: Nullable(Int32)
    - name: cdn_errors
      description: 'Metric: errors of the cdn during the view.'
      data_type: Nullable(Int32)
    - name: cdn_retries
      description: 'Metric: retries of the cdn during the view.'
      data_type: Nullable(Int32)
    - name: cdn_switches
      description: 'Metric: switches of the cdn during the view.'
      data_type: Nullable(Int32)
    - name: cdn_bytes
      description: 'Metric: bytes of the cdn during the view.'
      data_type: Nullable(Int32)
    - name: cdn_setup_ms
      description: 'Metric: setup_ms of the cdn during the view.'
      data_type: Nullable(Int32)
    - name: cdn_wait_ms
      description: 'Metric: wait_ms of the cdn during the view.'
      data_type: Nullable(Int32)
    - name: cdn_peak_ms
      description: 'Metric: peak_ms of the cdn during the view.'
      data_type: Nullable(Int32)
    - name: origin_name
      description: 'Dimension: the name of the origin.'
      data_type: Nullable(String)
    - name: origin_vendor
      description: 'Dimension: the vendor of the origin.'
      data_type: Nullable(String)
    - name: origin_version
      description: 'Dimension: the version of the origin.'
      data_type: Nullable(String)
    - name: origin_kind
      description: 'Dimension: the kind of the origin.'
      data_type: Nullable(String)
    - name: origin_region
      description: 'Dimension: the region of the origin.'
      data_type: Nullable(String)
    - name: origin_tier
      description: 'Dimension: the tier of the origin.'
      data_type: Nullable(String)
    - name: origin_language
      description: 'Dimension: the language of the origin.'
      data_type: Nullable(String)
    - name: origin_mode
      description: 'Dimension: the mode of the origin.'
      data_type: Nullable(String)
    - name: origin_requests
      description: 'Metric: requests of the origin during the view.'
      data_type: Nullable(Int32)
    - name: origin_errors
      description: 'Metric: errors of the origin during the view.'
      data_type: Nullable(Int32)
    - name: origin_retries
      description: 'Metric: retries of the origin during the view.'
      data_type: Nullable(Int32)
    - name: origin_switches
      description: 'Metric: switches of the origin during the view.'
      data_type: Nullable(Int32)
    - name: origin_bytes
      description: 'Metric: bytes of the origin during the view.'
      data_type: Nullable(Int32)
    - name: origin_setup_ms
      description: 'Metric: setup_ms of the origin during the view.'
      data_type: Nullable(Int32)
    - name: origin_wait_ms
      description: 'Metric: wait_ms of the origin during the view.'
      data_type: Nullable(Int32)
    - name: origin_peak_ms
      description: 'Metric: peak_ms of the origin during the view.'
      data_type: Nullable(Int32)
    - name: stream_name
      description: 'Dimension: the name of the stream.'
      data_type: Nullable(String)
    - name: stream_vendor
      description: 'Dimension: the vendor of the stream.'
      data_type: Nullable(String)
    - name: stream_version
      description: 'Dimension: the version of the stream.'
      data_type: Nullable(String)
    - name: stream_kind
      description: 'Dimension: the kind of the stream.'
      data_type: Nullable(String)
    - name: stream_region
      description: 'Dimension: the region of the stream.'
      data_type: Nullable(String)
    - name: stream_tier
      description: 'Dimension: the tier of the stream.'
      data_type: Nullable(String)
    - name: stream_language
      description: 'Dimension: the language of the stream.'
      data_type: Nullable(String)
    - name: stream_mode
      description: 'Dimension: the mode of the stream.'
      data_type: Nullable(String)
    - name: stream_requests
      description: 'Metric: requests of the stream during the view.'
      data_type: Nullable(Int32)
    - name: stream_errors
      description: 'Metric: errors of the stream during the view.'
      data_type: Nullable(Int32)
    - name: stream_retries
      description: 'Metric: retries of the stream during the view.'
      data_type: Nullable(Int32)
    - name: stream_switches
      description: 'Metric: switches of the stream during the view.'
      data_type: Nullable(Int32)
    - name: stream_bytes
      description: 'Metric: bytes of the stream during the view.'
      data_type: Nullable(Int32)
    - name: stream_setup_ms
      description: 'Metric: setup_ms of the stream during the view.'
      data_type: Nullable(Int32)
    - name: stream_wait_ms
      description: 'Metric: wait_ms of the stream during the view.'
      data_type: Nullable(Int32)
    - name: stream_peak_ms
      description: 'Metric: peak_ms of the stream during the view.'
      data_type: Nullable(Int32)
    - name: audio_name
      description: 'Dimension: the name of the audio.'
      data_type: Nullable(String)
    - name: audio_vendor
      description: 'Dimension: the vendor of the audio.'
      data_type: Nullable(String)
    - name: audio_version
      description: 'Dimension: the version of the audio.'
      data_type: Nullable(String)
    - name: audio_kind
      description: 'Dimension: the kind of the audio.'
      data_type: Nullable(String)
    - name: audio_region
      description: 'Dimension: the region of the audio.'
      data_type: Nullable(String)
    - name: audio_tier
      description: 'Dimension: the tier of the audio.'
      data_type: Nullable(String)
    - name: audio_language
      description: 'Dimension: the language of the audio.'
      data_type: Nullable(String)
    - name: audio_mode
      description: 'Dimension: the mode of the audio.'
      data_type: Nullable(String)
    - name: audio_requests
      description: 'Metric: requests of the audio during the view.'
      data_type: Nullable(Int32)
    - name: audio_errors
      description: 'Metric: errors of the audio during the view.'
      data_type: Nullable(Int32)
    - name: audio_retries
      description: 'Metric: retries of the audio during the view.'
      data_type: Nullable(Int32)
    - name: audio_switches
      description: 'Metric: switches of the audio during the view.'
      data_type: Nullable(Int32)
    - name: audio_bytes
      description: 'Metric: bytes of the audio during the view.'
      data_type: Nullable(Int32)
    - name: audio_setup_ms
      description: 'Metric: setup_ms of the audio during the view.'
      data_type: Nullable(Int32)
    - name: audio_wait_ms
      description: 'Metric: wait_ms of the audio during the view.'
      data_type: Nullable(Int32)
    - name: audio_peak_ms
      description: 'Metric: peak_ms of the audio during the view.'
      data_type: Nullable(Int32)
    - name: caption_name
      description: 'Dimension: the name of the caption.'
      data_type: Nullable(String)
    - name: caption_vendor
      description: 'Dimension: the vendor of the caption.'
      data_type: Nullable(String)
    - name: caption_version
      description: 'Dimension: the version of the caption.'
      data_type: Nullable(String)
    - name: caption_kind
      description: 'Dimension: the kind of the caption.'
      data_type: Nullable(String)
    - name: caption_region
      description: 'Dimension: the region of the caption.'
      data_type: Nullable(String)
    - name: caption_tier
      description: 'Dimension: the tier of the caption.'
      data_type: Nullable(String)
    - name: caption_language
      description: 'Dimension: the language of the caption.'
      data_type: Nullable(String)
    - name: caption_mode
      description: 'Dimension: the mode of the caption.'
      data_type: Nullable(String)
    - name: caption_requests
      description: 'Metric: requests of the caption during the view.'
      data_type: Nullable(Int32)
    - name: caption_errors
      description: 'Metric: errors of the caption during the view.'
      data_type: Nullable(Int32)
    - name: caption_retries
      description: 'Metric: retries of the caption during the view.'
      data_type: Nullable(Int32)
    - name: caption_switches
      description: 'Metric: switches of the caption during the view.'
      data_type: Nullable(Int32)
    - name: caption_bytes
      description: 'Metric: bytes of the caption during the view.'
      data_type: Nullable(Int32)
    - name: caption_setup_ms
      description: 'Metric: setup_ms of the caption during the view.'
      data_type: Nullable(Int32)
    - name: caption_wait_ms
      description: 'Metric: wait_ms of the caption during the view.'
      data_type: Nullable(Int32)
    - name: caption_peak_ms
      description: 'Metric: peak_ms of the caption during the view.'
      data_type: Nullable(Int32)
    - name: ad_name
      description: 'Dimension: the name of the ad.'
      data_type: Nullable(String)
    - name: ad_vendor
      description: 'Dimension: the vendor of the ad.'
      data_type: Nullable(String)
    - name: ad_version
      description: 'Dimension: the version of the ad.'
      data_type: Nullable(String)
    - name: ad_kind
      description: 'Dimension: the kind of the ad.'
      data_type: Nullable(String)
    - name: ad_region
      description: 'Dimension: the region of the ad.'
      data_type: Nullable(String)
    - name: ad_tier
      description: 'Dimension: the tier of the ad.'
      data_type: Nullable(String)
    - name: ad_language
      description: 'Dimension: the language of the ad.'
      data_type: Nullable(String)
    - name: ad_mode
      description: 'Dimension: the mode of the ad.'
      data_type: Nullable(String)
    - name: ad_requests
      description: 'Metric: requests of the ad during the view.'
      data_type: Nullable(Int32)
    - name: ad_errors
      description: 'Metric: errors of the ad during the view.'
      data_type: Nullable(Int32)
    - name: ad_retries
      description: 'Metric: retries of the ad during the view.'
      data_type: Nullable(Int32)
    - name: ad_switches
      description: 'Metric: switches of the ad during the view.'
      data_type: Nullable(Int32)
    - name: ad_bytes
      description: 'Metric: bytes of the ad during the view.'
      data_type: Nullable(Int32)
    - name: ad_setup_ms
      description: 'Metric: setup_ms of the ad during the view.'
      data_type: Nullable(Int32)
    - name: ad_wait_ms
      description: 'Metric: wait_ms of the ad during the view.'
      data_type: Nullable(Int32)
    - name: ad_peak_ms
      description: 'Metric: peak_ms of the ad during the view.'
      data_type: Nullable(Int32)
    - name: drm_name
      description: 'Dimension: the name of the drm.'
      data_type: Nullable(String)
    - name: drm_vendor
      description: 'Dimension: the vendor of the drm.'
      data_type: Nullable(String)
    - name: drm_version
      description: 'Dimension: the version of the drm.'
      data_type: Nullable(String)
    - name: drm_kind
      description: 'Dimension: the kind of the drm.'
      data_type: Nullable(String)
    - name: drm_region
      description: 'Dimension: the region of the drm.'
      data_type: Nullable(String)
    - name: drm_tier
      description: 'Dimension: the tier of the drm.'
      data_type: Nullable(String)
    - name: drm_language
      description: 'Dimension: the language of the drm.'
      data_type: Nullable(String)
    - name: drm_mode
      description: 'Dimension: the mode of the drm.'
      data_type: Nullable(String)
    - name: drm_requests
      description: 'Metric: requests of the drm during the view.'
      data_type: Nullable(Int32)
    - name: drm_errors
      description: 'Metric: errors of the drm during the view.'
      data_type: Nullable(Int32)
    - name: drm_retries
      description: 'Metric: retries of the drm during the view.'
      data_type: Nullable(Int32)
    - name: drm_switches
      description: 'Metric: switches of the drm during the view.'
      data_type: Nullable(Int32)
    - name: drm_bytes
      description: 'Metric: bytes of the drm during the view.'
      data_type: Nullable(Int32)
    - name: drm_setup_ms
      description: 'Metric: setup_ms of the drm during the view.'
      data_type: Nullable(Int32)
    - name: drm_wait_ms
      description: 'Metric: wait_ms of the drm during the view.'
      data_type: Nullable(Int32)
    - name: drm_peak_ms
      description: 'Metric: peak_ms of the drm during the view.'
      data_type: Nullable(Int32)
    - name: page_name
      description: 'Dimension: the name of the page.'
      data_type: Nullable(String)
    - name: page_vendor
      description: 'Dimension: the vendor of the page.'
      data_type: Nullable(String)
    - name: page_version
      description: 'Dimension: the version of the page.'
      data_type: Nullable(String)
    - name: page_kind
      description: 'Dimension: the kind of the page.'
      data_type: Nullable(String)
    - name: page_region
      description: 'Dimension: the region of the page.'
      data_type: Nullable(String)
    - name: page_tier
      description: 'Dimension: the tier of the page.'
      data_type: Nullable(String)
    - name: page_language
      description: 'Dimension: the language of the page.'
      data_type: Nullable(String)
    - name: page_mode
      description: 'Dimension: the mode of the page.'
      data_type: Nullable(String)
    - name: page_requests
      description: 'Metric: requests of the page during the view.'
      data_type: Nullable(Int32)
    - name: page_errors
      description: 'Metric: errors of the page during the view.'
      data_type: Nullable(Int32)
    - name: page_retries
      description: 'Metric: retries of the page during the view.'
      data_type: Nullable(Int32)
    - name: page_switches
      description: 'Metric: switches of the page during the view.'
      data_type: Nullable(Int32)
    - name: page_bytes
      description: 'Metric: bytes of the page during the view.'
      data_type: Nullable(Int32)
    - name: page_setup_ms
      description: 'Metric: setup_ms of the page during the view.'
      data_type: Nullable(Int32)
    - name: page_wait_ms
      description: 'Metric: wait_ms of the page during the view.'
      data_type: Nullable(Int32)
    - name: page_peak_ms
      description: 'Metric: peak_ms of the page during the view.'
      data_type: Nullable(Int32)
  - name: video_views_daily
    identifier: video_views_daily
    description: 'A rollup of video_views. Grain: one row for each day, customer_id.'
    config:
      meta:
        dagster:
          asset_key:
          - clickhouse
          - video_views_daily
      loaded_at_field: toDateTime64(`bucket`, 0, 'UTC')
      freshness:
        warn_after:
          count: 2
          period: day
    columns:
    - name: bucket
      description: The start of the UTC day of started_at.
    - name: customer_id
      description: The customer whose video it is.
      data_type: Int32
    - name: views
      description: count, exact.
      data_type: Int64
    - name: viewers
      description: 'count_distinct(viewer_id), exact. Do not add it up across rows: ask trueup query for a coarser
        grain. viewer_id: Who watched.'
      data_type: Int64
    - name: rebuffer_ratio
      description: 'sum(rebuffer_ms) / sum(watch_ms), exact. Do not add it up across rows: ask trueup query for
        a coarser grain. rebuffer_ms: Milliseconds spent stalled. watch_ms: Milliseconds watched.'
      data_type: Nullable(Float64)
models:
- name: stg_video_views
  description: 'One viewer watching one video. A paused view is updated when it resumes.


    The current rows of public.video_views in app. Today and the 90 days before are kept. Grain: one row for each
    id.'
  columns:
  - name: id
    description: The view.
    data_type: UUID
  - name: customer_id
    description: The customer whose video it is.
    data_type: Int32
  - name: viewer_id
    description: Who watched.
    data_type: Int64
  - name: state
    description: playing, paused or ended.
    data_type: String
  - name: operating_system
    description: The viewer's operating system.
    data_type: String
  - name: country
    description: The viewer's country, as an ISO code.
    data_type: String
  - name: started_at
    description: When the viewer pressed play.
    data_type: DateTime64(6, 'UTC')
  - name: startup_ms
    description: Milliseconds to the first frame. NULL if it never came.
    data_type: Nullable(Int32)
  - name: rebuffer_ms
    description: Milliseconds spent stalled.
    data_type: Int32
  - name: watch_ms
    description: Milliseconds watched.
    data_type: Int64
  - name: player_name
    description: 'Dimension: the name of the player.'
    data_type: Nullable(String)
  - name: player_vendor
    description: 'Dimension: the vendor of the player.'
    data_type: Nullable(String)
  - name: player_version
    description: 'Dimension: the version of the player.'
    data_type: Nullable(String)
  - name: player_kind
    description: 'Dimension: the kind of the player.'
    data_type: Nullable(String)
  - name: player_region
    description: 'Dimension: the region of the player.'
    data_type: Nullable(String)
  - name: player_tier
    description: 'Dimension: the tier of the player.'
    data_type: Nullable(String)
  - name: player_language
    description: 'Dimension: the language of the player.'
    data_type: Nullable(String)
  - name: player_mode
    description: 'Dimension: the mode of the player.'
    data_type: Nullable(String)
  - name: player_requests
    description: 'Metric: requests of the player during the view.'
    data_type: Nullable(Int32)
  - name: player_errors
    description: 'Metric: errors of the player during the view.'
    data_type: Nullable(Int32)
  - name: player_retries
    description: 'Metric: retries of the player during the view.'
    data_type: Nullable(Int32)
  - name: player_switches
    description: 'Metric: switches of the player during the view.'
    data_type: Nullable(Int32)
  - name: player_bytes
    description: 'Metric: bytes of the player during the view.'
    data_type: Nullable(Int32)
  - name: player_setup_ms
    description: 'Metric: setup_ms of the player during the view.'
    data_type: Nullable(Int32)
  - name: player_wait_ms
    description: 'Metric: wait_ms of the player during the view.'
    data_type: Nullable(Int32)
  - name: player_peak_ms
    description: 'Metric: peak_ms of the player during the view.'
    data_type: Nullable(Int32)
  - name: device_name
    description: 'Dimension: the name of the device.'
    data_type: Nullable(String)
  - name: device_vendor
    description: 'Dimension: the vendor of the device.'
    data_type: Nullable(String)
  - name: device_version
    description: 'Dimension: the version of the device.'
    data_type: Nullable(String)
  - name: device_kind
    description: 'Dimension: the kind of the device.'
    data_type: Nullable(String)
  - name: device_region
    description: 'Dimension: the region of the device.'
    data_type: Nullable(String)
  - name: device_tier
    description: 'Dimension: the tier of the device.'
    data_type: Nullable(String)
  - name: device_language
    description: 'Dimension: the language of the device.'
    data_type: Nullable(String)
  - name: device_mode
    description: 'Dimension: the mode of the device.'
    data_type: Nullable(String)
  - name: device_requests
    description: 'Metric: requests of the device during the view.'
    data_type: Nullable(Int32)
  - name: device_errors
    description: 'Metric: errors of the device during the view.'
    data_type: Nullable(Int32)
  - name: device_retries
    description: 'Metric: retries of the device during the view.'
    data_type: Nullable(Int32)
  - name: device_switches
    description: 'Metric: switches of the device during the view.'
    data_type: Nullable(Int32)
  - name: device_bytes
    description: 'Metric: bytes of the device during the view.'
    data_type: Nullable(Int32)
  - name: device_setup_ms
    description: 'Metric: setup_ms of the device during the view.'
    data_type: Nullable(Int32)
  - name: device_wait_ms
    description: 'Metric: wait_ms of the device during the view.'
    data_type: Nullable(Int32)
  - name: device_peak_ms
    description: 'Metric: peak_ms of the device during the view.'
    data_type: Nullable(Int32)
  - name: browser_name
    description: 'Dimension: the name of the browser.'
    data_type: Nullable(String)
  - name: browser_vendor
    description: 'Dimension: the vendor of the browser.'
    data_type: Nullable(String)
  - name: browser_version
    description: 'Dimension: the version of the browser.'
    data_type: Nullable(String)
  - name: browser_kind
    description: 'Dimension: the kind of the browser.'
    data_type: Nullable(String)
  - name: browser_region
    description: 'Dimension: the region of the browser.'
    data_type: Nullable(String)
  - name: browser_tier
    description: 'Dimension: the tier of the browser.'
    data_type: Nullable(String)
  - name: browser_language
    description: 'Dimension: the language of the browser.'
    data_type: Nullable(String)
  - name: browser_mode
    description: 'Dimension: the mode of the browser.'
    data_type: Nullable(String)
  - name: browser_requests
    description: 'Metric: requests of the browser during the view.'
    data_type: Nullable(Int32)
  - name: browser_errors
    description: 'Metric: errors of the browser during the view.'
    data_type: Nullable(Int32)
  - name: browser_retries
    description: 'Metric: retries of the browser during the view.'
    data_type: Nullable(Int32)
  - name: browser_switches
    description: 'Metric: switches of the browser during the view.'
    data_type: Nullable(Int32)
  - name: browser_bytes
    description: 'Metric: bytes of the browser during the view.'
    data_type: Nullable(Int32)
  - name: browser_setup_ms
    description: 'Metric: setup_ms of the browser during the view.'
    data_type: Nullable(Int32)
  - name: browser_wait_ms
    description: 'Metric: wait_ms of the browser during the view.'
    data_type: Nullable(Int32)
  - name: browser_peak_ms
    description: 'Metric: peak_ms of the browser during the view.'
    data_type: Nullable(Int32)
  - name: network_name
    description: 'Dimension: the name of the network.'
    data_type: Nullable(String)
  - name: network_vendor
    description: 'Dimension: the vendor of the network.'
    data_type: Nullable(String)
  - name: network_version
    description: 'Dimension: the version of the network.'
    data_type: Nullable(String)
  - name: network_kind
    description: 'Dimension: the kind of the network.'
    data_type: Nullable(String)
  - name: network_region
    description: 'Dimension: the region of the network.'
    data_type: Nullable(String)
  - name: network_tier
    description: 'Dimension: the tier of the network.'
    data_type: Nullable(String)
  - name: network_language
    description: 'Dimension: the language of the network.'
    data_type: Nullable(String)
  - name: network_mode
    description: 'Dimension: the mode of the network.'
    data_type: Nullable(String)
  - name: network_requests
    description: 'Metric: requests of the network during the view.'
    data_type: Nullable(Int32)
  - name: network_errors
    description: 'Metric: errors of the network during the view.'
    data_type: Nullable(Int32)
  - name: network_retries
    description: 'Metric: retries of the network during the view.'
    data_type: Nullable(Int32)
  - name: network_switches
    description: 'Metric: switches of the network during the view.'
    data_type: Nullable(Int32)
  - name: network_bytes
    description: 'Metric: bytes of the network during the view.'
    data_type: Nullable(Int32)
  - name: network_setup_ms
    description: 'Metric: setup_ms of the network during the view.'
    data_type: Nullable(Int32)
  - name: network_wait_ms
    description: 'Metric: wait_ms of the network during the view.'
    data_type: Nullable(Int32)
  - name: network_peak_ms
    description: 'Metric: peak_ms of the network during the view.'
    data_type: Nullable(Int32)
  - name: cdn_name
    description: 'Dimension: the name of the cdn.'
    data_type: Nullable(String)
  - name: cdn_vendor
    description: 'Dimension: the vendor of the cdn.'
    data_type: Nullable(String)
  - name: cdn_version
    description: 'Dimension: the version of the cdn.'
    data_type: Nullable(String)
  - name: cdn_kind
    description: 'Dimension: the kind of the cdn.'
    data_type: Nullable(String)
  - name: cdn_region
    description: 'Dimension: the region of the cdn.'
    data_type: Nullable(String)
  - name: cdn_tier
    description: 'Dimension: the tier of the cdn.'
    data_type: Nullable(String)
  - name: cdn_language
    description: 'Dimension: the language of the cdn.'
    data_type: Nullable(String)
  - name: cdn_mode
    description: 'Dimension: the mode of the cdn.'
    data_type: Nullable(String)
  - name: cdn_requests
    description: 'Metric: requests of the cdn during the view.'
    data_type: Nullable(Int32)
  - name: cdn_errors
    description: 'Metric: errors of the cdn during the view.'
    data_type: Nullable(Int32)
  - name: cdn_retries
    description: 'Metric: retries of the cdn during the view.'
    data_type: Nullable(Int32)
  - name: cdn_switches
    description: 'Metric: switches of the cdn during the view.'
    data_type: Nullable(Int32)
  - name: cdn_bytes
    description: 'Metric: bytes of the cdn during the view.'
    data_type: Nullable(Int32)
  - name: cdn_setup_ms
    description: 'Metric: setup_ms of the cdn during the view.'
    data_type: Nullable(Int32)
  - name: cdn_wait_ms
    description: 'Metric: wait_ms of the cdn during the view.'
    data_type: Nullable(Int32)
  - name: cdn_peak_ms
    description: 'Metric: peak_ms of the cdn during the view.'
    data_type: Nullable(Int32)
  - name: origin_name
    description: 'Dimension: the name of the origin.'
    data_type: Nullable(String)
  - name: origin_vendor
    description: 'Dimension: the vendor of the origin.'
    data_type: Nullable(String)
  - name: origin_version
    description: 'Dimension: the version of the origin.'
    data_type: Nullable(String)
  - name: origin_kind
    description: 'Dimension: the kind of the origin.'
    data_type: Nullable(String)
  - name: origin_region
    description: 'Dimension: the region of the origin.'
    data_type: Nullable(String)
  - name: origin_tier
    description: 'Dimension: the tier of the origin.'
    data_type: Nullable(String)
  - name: origin_language
    description: 'Dimension: the language of the origin.'
    data_type: Nullable(String)
  - name: origin_mode
    description: 'Dimension: the mode of the origin.'
    data_type: Nullable(String)
  - name: origin_requests
    description: 'Metric: requests of the origin during the view.'
    data_type: Nullable(Int32)
  - name: origin_errors
    description: 'Metric: errors of the origin during the view.'
    data_type: Nullable(Int32)
  - name: origin_retries
    description: 'Metric: retries of the origin during the view.'
    data_type: Nullable(Int32)
  - name: origin_switches
    description: 'Metric: switches of the origin during the view.'
    data_type: Nullable(Int32)
  - name: origin_bytes
    description: 'Metric: bytes of the origin during the view.'
    data_type: Nullable(Int32)
  - name: origin_setup_ms
    description: 'Metric: setup_ms of the origin during the view.'
    data_type: Nullable(Int32)
  - name: origin_wait_ms
    description: 'Metric: wait_ms of the origin during the view.'
    data_type: Nullable(Int32)
  - name: origin_peak_ms
    description: 'Metric: peak_ms of the origin during the view.'
    data_type: Nullable(Int32)
  - name: stream_name
    description: 'Dimension: the name of the stream.'
    data_type: Nullable(String)
  - name: stream_vendor
    description: 'Dimension: the vendor of the stream.'
    data_type: Nullable(String)
  - name: stream_version
    description: 'Dimension: the version of the stream.'
    data_type: Nullable(String)
  - name: stream_kind
    description: 'Dimension: the kind of the stream.'
    data_type: Nullable(String)
  - name: stream_region
    description: 'Dimension: the region of the stream.'
    data_type: Nullable(String)
  - name: stream_tier
    description: 'Dimension: the tier of the stream.'
    data_type: Nullable(String)
  - name: stream_language
    description: 'Dimension: the language of the stream.'
    data_type: Nullable(String)
  - name: stream_mode
    description: 'Dimension: the mode of the stream.'
    data_type: Nullable(String)
  - name: stream_requests
    description: 'Metric: requests of the stream during the view.'
    data_type: Nullable(Int32)
  - name: stream_errors
    description: 'Metric: errors of the stream during the view.'
    data_type: Nullable(Int32)
  - name: stream_retries
    description: 'Metric: retries of the stream during the view.'
    data_type: Nullable(Int32)
  - name: stream_switches
    description: 'Metric: switches of the stream during the view.'
    data_type: Nullable(Int32)
  - name: stream_bytes
    description: 'Metric: bytes of the stream during the view.'
    data_type: Nullable(Int32)
  - name: stream_setup_ms
    description: 'Metric: setup_ms of the stream during the view.'
    data_type: Nullable(Int32)
  - name: stream_wait_ms
    description: 'Metric: wait_ms of the stream during the view.'
    data_type: Nullable(Int32)
  - name: stream_peak_ms
    description: 'Metric: peak_ms of the stream during the view.'
    data_type: Nullable(Int32)
  - name: audio_name
    description: 'Dimension: the name of the audio.'
    data_type: Nullable(String)
  - name: audio_vendor
    description: 'Dimension: the vendor of the audio.'
    data_type: Nullable(String)
  - name: audio_version
    description: 'Dimension: the version of the audio.'
    data_type: Nullable(String)
  - name: audio_kind
    description: 'Dimension: the kind of the audio.'
    data_type: Nullable(String)
  - name: audio_region
    description: 'Dimension: the region of the audio.'
    data_type: Nullable(String)
  - name: audio_tier
    description: 'Dimension: the tier of the audio.'
    data_type: Nullable(String)
  - name: audio_language
    description: 'Dimension: the language of the audio.'
    data_type: Nullable(String)
  - name: audio_mode
    description: 'Dimension: the mode of the audio.'
    data_type: Nullable(String)
  - name: audio_requests
    description: 'Metric: requests of the audio during the view.'
    data_type: Nullable(Int32)
  - name: audio_errors
    description: 'Metric: errors of the audio during the view.'
    data_type: Nullable(Int32)
  - name: audio_retries
    description: 'Metric: retries of the audio during the view.'
    data_type: Nullable(Int32)
  - name: audio_switches
    description: 'Metric: switches of the audio during the view.'
    data_type: Nullable(Int32)
  - name: audio_bytes
    description: 'Metric: bytes of the audio during the view.'
    data_type: Nullable(Int32)
  - name: audio_setup_ms
    description: 'Metric: setup_ms of the audio during the view.'
    data_type: Nullable(Int32)
  - name: audio_wait_ms
    description: 'Metric: wait_ms of the audio during the view.'
    data_type: Nullable(Int32)
  - name: audio_peak_ms
    description: 'Metric: peak_ms of the audio during the view.'
    data_type: Nullable(Int32)
  - name: caption_name
    description: 'Dimension: the name of the caption.'
    data_type: Nullable(String)
  - name: caption_vendor
    description: 'Dimension: the vendor of the caption.'
    data_type: Nullable(String)
  - name: caption_version
    description: 'Dimension: the version of the caption.'
    data_type: Nullable(String)
  - name: caption_kind
    description: 'Dimension: the kind of the caption.'
    data_type: Nullable(String)
  - name: caption_region
    description: 'Dimension: the region of the caption.'
    data_type: Nullable(String)
  - name: caption_tier
    description: 'Dimension: the tier of the caption.'
    data_type: Nullable(String)
  - name: caption_language
    description: 'Dimension: the language of the caption.'
    data_type: Nullable(String)
  - name: caption_mode
    description: 'Dimension: the mode of the caption.'
    data_type: Nullable(String)
  - name: caption_requests
    description: 'Metric: requests of the caption during the view.'
    data_type: Nullable(Int32)
  - name: caption_errors
    description: 'Metric: errors of the caption during the view.'
    data_type: Nullable(Int32)
  - name: caption_retries
    description: 'Metric: retries of the caption during the view.'
    data_type: Nullable(Int32)
  - name: caption_switches
    description: 'Metric: switches of the caption during the view.'
    data_type: Nullable(Int32)
  - name: caption_bytes
    description: 'Metric: bytes of the caption during the view.'
    data_type: Nullable(Int32)
  - name: caption_setup_ms
    description: 'Metric: setup_ms of the caption during the view.'
    data_type: Nullable(Int32)
  - name: caption_wait_ms
    description: 'Metric: wait_ms of the caption during the view.'
    data_type: Nullable(Int32)
  - name: caption_peak_ms
    description: 'Metric: peak_ms of the caption during the view.'
    data_type: Nullable(Int32)
  - name: ad_name
    description: 'Dimension: the name of the ad.'
    data_type: Nullable(String)
  - name: ad_vendor
    description: 'Dimension: the vendor of the ad.'
    data_type: Nullable(String)
  - name: ad_version
    description: 'Dimension: the version of the ad.'
    data_type: Nullable(String)
  - name: ad_kind
    description: 'Dimension: the kind of the ad.'
    data_type: Nullable(String)
  - name: ad_region
    description: 'Dimension: the region of the ad.'
    data_type: Nullable(String)
  - name: ad_tier
    description: 'Dimension: the tier of the ad.'
    data_type: Nullable(String)
  - name: ad_language
    description: 'Dimension: the language of the ad.'
    data_type: Nullable(String)
  - name: ad_mode
    description: 'Dimension: the mode of the ad.'
    data_type: Nullable(String)
  - name: ad_requests
    description: 'Metric: requests of the ad during the view.'
    data_type: Nullable(Int32)
  - name: ad_errors
    description: 'Metric: errors of the ad during the view.'
    data_type: Nullable(Int32)
  - name: ad_retries
    description: 'Metric: retries of the ad during the view.'
    data_type: Nullable(Int32)
  - name: ad_switches
    description: 'Metric: switches of the ad during the view.'
    data_type: Nullable(Int32)
  - name: ad_bytes
    description: 'Metric: bytes of the ad during the view.'
    data_type: Nullable(Int32)
  - name: ad_setup_ms
    description: 'Metric: setup_ms of the ad during the view.'
    data_type: Nullable(Int32)
  - name: ad_wait_ms
    description: 'Metric: wait_ms of the ad during the view.'
    data_type: Nullable(Int32)
  - name: ad_peak_ms
    description: 'Metric: peak_ms of the ad during the view.'
    data_type: Nullable(Int32)
  - name: drm_name
    description: 'Dimension: the name of the drm.'
    data_type: Nullable(String)
  - name: drm_vendor
    description: 'Dimension: the vendor of the drm.'
    data_type: Nullable(String)
  - name: drm_version
    description: 'Dimension: the version of the drm.'
    data_type: Nullable(String)
  - name: drm_kind
    description: 'Dimension: the kind of the drm.'
    data_type: Nullable(String)
  - name: drm_region
    description: 'Dimension: the region of the drm.'
    data_type: Nullable(String)
  - name: drm_tier
    description: 'Dimension: the tier of the drm.'
    data_type: Nullable(String)
  - name: drm_language
    description: 'Dimension: the language of the drm.'
    data_type: Nullable(String)
  - name: drm_mode
    description: 'Dimension: the mode of the drm.'
    data_type: Nullable(String)
  - name: drm_requests
    description: 'Metric: requests of the drm during the view.'
    data_type: Nullable(Int32)
  - name: drm_errors
    description: 'Metric: errors of the drm during the view.'
    data_type: Nullable(Int32)
  - name: drm_retries
    description: 'Metric: retries of the drm during the view.'
    data_type: Nullable(Int32)
  - name: drm_switches
    description: 'Metric: switches of the drm during the view.'
    data_type: Nullable(Int32)
  - name: drm_bytes
    description: 'Metric: bytes of the drm during the view.'
    data_type: Nullable(Int32)
  - name: drm_setup_ms
    description: 'Metric: setup_ms of the drm during the view.'
    data_type: Nullable(Int32)
  - name: drm_wait_ms
    description: 'Metric: wait_ms of the drm during the view.'
    data_type: Nullable(Int32)
  - name: drm_peak_ms
    description: 'Metric: peak_ms of the drm during the view.'
    data_type: Nullable(Int32)
  - name: page_name
    description: 'Dimension: the name of the page.'
    data_type: Nullable(String)
  - name: page_vendor
    description: 'Dimension: the vendor of the page.'
    data_type: Nullable(String)
  - name: page_version
    description: 'Dimension: the version of the page.'
    data_type: Nullable(String)
  - name: page_kind
    description: 'Dimension: the kind of the page.'
    data_type: Nullable(String)
  - name: page_region
    description: 'Dimension: the region of the page.'
    data_type: Nullable(String)
  - name: page_tier
    description: 'Dimension: the tier of the page.'
    data_type: Nullable(String)
  - name: page_language
    description: 'Dimension: the language of the page.'
    data_type: Nullable(String)
  - name: page_mode
    description: 'Dimension: the mode of the page.'
    data_type: Nullable(String)
  - name: page_requests
    description: 'Metric: requests of the page during the view.'
    data_type: Nullable(Int32)
  - name: page_errors
    description: 'Metric: errors of the page during the view.'
    data_type: Nullable(Int32)
  - name: page_retries
    description: 'Metric: retries of the page during the view.'
    data_type: Nullable(Int32)
  - name: page_switches
    description: 'Metric: switches of the page during the view.'
    data_type: Nullable(Int32)
  - name: page_bytes
    description: 'Metric: bytes of the page during the view.'
    data_type: Nullable(Int32)
  - name: page_setup_ms
    description: 'Metric: setup_ms of the page during the view.'
    data_type: Nullable(Int32)
  - name: page_wait_ms
    description: 'Metric: wait_ms of the page during the view.'
    data_type: Nullable(Int32)
  - name: page_peak_ms
    description: 'Metric: peak_ms of the page during the view.'
    data_type: Nullable(Int32)
