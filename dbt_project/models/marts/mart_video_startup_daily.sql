{{ config(materialized='by_day') }}

with video_views as (
    select * from {{ ref('stg_video_views') }}
    where {{ trueup_changed_days('video_views', 'started_at') }}
)

select
    toDate32(started_at) as day,
    operating_system,
    country,
    count(startup_ms) as views,
    quantileExactInclusive(0.5)(startup_ms) as p50_startup_ms,
    quantileExactInclusive(0.95)(startup_ms) as p95_startup_ms,
    quantileExactInclusive(0.99)(startup_ms) as p99_startup_ms,
    max(startup_ms) as max_startup_ms
from video_views
group by day, operating_system, country
