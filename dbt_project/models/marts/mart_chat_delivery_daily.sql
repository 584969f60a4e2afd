{{ config(materialized='by_day') }}

with deliveries as (
    select * from {{ ref('stg_chat_deliveries') }}
    where {{ trueup_changed_days('chat_deliveries', 'sent_at') }}
)

select
    toDate32(assumeNotNull(sent_at)) as day,
    count() as messages,
    count(latency_ms) as delivered,
    quantileExactInclusive(0.5)(latency_ms) as p50_latency_ms,
    quantileExactInclusive(0.99)(latency_ms) as p99_latency_ms
from deliveries
group by day
