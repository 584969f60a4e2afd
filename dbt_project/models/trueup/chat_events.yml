# Written by `trueup plan`, which overwrites any edit.
version: 2
sources:
- name: trueup
  schema: '{{ target.schema }}'
  description: The tables and rollups that Trueup keeps in ClickHouse. A plain SELECT on any is right.
  tables:
  - name: chat_events
    identifier: chat_events
    description: 'Each creation, edit and deletion of a message, rebuilt from the messages and their edits.


      The current rows of the extract message_events in app. Today and the 90 days before are kept. Grain: one row
      for each message_id and event_id.'
    config:
      meta:
        dagster:
          asset_key:
          - clickhouse
          - chat_events
      loaded_at_field: toDateTime64(`happened_at`, 0, 'UTC')
      freshness:
        warn_after:
          count: 2
          period: day
    columns:
    - name: event_id
      description: The event. There is one row for each.
      data_type: String
    - name: event_type
      description: created, edited or deleted.
      data_type: Nullable(String)
    - name: environment_id
      description: The environment that is billed for it.
      data_type: Nullable(Int32)
    - name: channel_id
      description: The message's channel.
      data_type: Nullable(Int32)
    - name: message_id
      description: The message.
      data_type: Int64
    - name: author_id
      description: The message's author. NULL for a message from the system.
      data_type: Nullable(Int64)
    - name: text_length
      description: The characters of text that the event produced. NULL where that text is gone.
      data_type: Nullable(Int32)
    - name: happened_at
      description: When it happened.
      data_type: Nullable(DateTime64(6, 'UTC'))
    - name: changed_at
      description: When the message last changed. An edit or a deletion changes its earlier events too.
      data_type: Nullable(DateTime64(6, 'UTC'))
    - name: edit_id
      description: The edit. NULL for the other events.
      data_type: Nullable(Int64)
  - name: chat_usage_daily
    identifier: chat_usage_daily
    description: 'A rollup of chat_events where event_type = ''created''. Grain: one row for each day, environment_id.'
    config:
      meta:
        dagster:
          asset_key:
          - clickhouse
          - chat_usage_daily
      loaded_at_field: toDateTime64(`bucket`, 0, 'UTC')
      freshness:
        warn_after:
          count: 2
          period: day
    columns:
    - name: bucket
      description: The start of the UTC day of happened_at.
    - name: environment_id
      description: The environment that is billed for it.
      data_type: Nullable(Int32)
    - name: messages
      description: count, exact.
      data_type: Int64
    - name: active_users
      description: 'count_distinct(author_id), exact. Do not add it up across rows: ask trueup query for a coarser
        grain. author_id: The message''s author. NULL for a message from the system.'
      data_type: Int64
models:
- name: stg_chat_events
  description: 'Each creation, edit and deletion of a message, rebuilt from the messages and their edits.


    The current rows of the extract message_events in app. Today and the 90 days before are kept. Grain: one row
    for each message_id and event_id.'
  columns:
  - name: event_id
    description: The event. There is one row for each.
    data_type: String
  - name: event_type
    description: created, edited or deleted.
    data_type: Nullable(String)
  - name: environment_id
    description: The environment that is billed for it.
    data_type: Nullable(Int32)
  - name: channel_id
    description: The message's channel.
    data_type: Nullable(Int32)
  - name: message_id
    description: The message.
    data_type: Int64
  - name: author_id
    description: The message's author. NULL for a message from the system.
    data_type: Nullable(Int64)
  - name: text_length
    description: The characters of text that the event produced. NULL where that text is gone.
    data_type: Nullable(Int32)
  - name: happened_at
    description: When it happened.
    data_type: Nullable(DateTime64(6, 'UTC'))
  - name: changed_at
    description: When the message last changed. An edit or a deletion changes its earlier events too.
    data_type: Nullable(DateTime64(6, 'UTC'))
  - name: edit_id
    description: The edit. NULL for the other events.
    data_type: Nullable(Int64)
