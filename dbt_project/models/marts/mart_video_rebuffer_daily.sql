{{ config(materialized='by_day') }}

with video_views as (
    select * from {{ ref('stg_video_views') }}
    where {{ trueup_changed_days('video_views', 'started_at') }}
)

select
    toDate32(started_at) as day,
    operating_system,
    country,
    count(rebuffer_ms) as views,
    quantileExactInclusive(0.5)(rebuffer_ms) as p50_rebuffer_ms,
    quantileExactInclusive(0.95)(rebuffer_ms) as p95_rebuffer_ms,
    quantileExactInclusive(0.99)(rebuffer_ms) as p99_rebuffer_ms,
    max(rebuffer_ms) as max_rebuffer_ms
from video_views
group by day, operating_system, country
