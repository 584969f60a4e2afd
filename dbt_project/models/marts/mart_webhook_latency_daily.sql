{{ config(materialized='by_day') }}

with events as (
    select * from {{ ref('stg_webhook_events') }}
    where {{ trueup_changed_days('webhook_events', 'created_at') }}
)

select
    toDate32(created_at) as day,
    team_id,
    count() as deliveries,
    min(latency_ms) as min_latency_ms,
    quantileExactInclusive(0.5)(latency_ms) as p50_latency_ms,
    quantileExactInclusive(0.95)(latency_ms) as p95_latency_ms,
    quantileExactInclusive(0.99)(latency_ms) as p99_latency_ms,
    max(latency_ms) as max_latency_ms,
    now64(3, 'UTC') as built_at
from events
where status = 'DELIVERED'
group by day, team_id
