{{ config(materialized='table', order_by='(month, environment_id)', settings={'allow_nullable_key': 1}) }}

-- Only the rollup is read, so months whose raw events have expired are still billed.
with daily_usage as (
    select * from {{ source('trueup', 'chat_usage_daily') }}
)

select
    toStartOfMonth(bucket) as month,
    environment_id,
    sum(messages) as billed_messages,
    max(active_users) as peak_daily_users
from daily_usage
group by month, environment_id
