CREATE MATERIALIZED VIEW IF NOT EXISTS ${database}.`_tu_rollup_chat_usage_daily_feed`
TO ${database}.`_tu_rollup_chat_usage_daily` AS
SELECT
    toInt16(_tu_copy) AS _tu_distinct,
    `environment_id`,
    fromUnixTimestamp64Micro(toInt64(toUnixTimestamp64Micro(`happened_at`) - positiveModulo(toUnixTimestamp64Micro(`happened_at`), 86400000000)), 'UTC') AS _tu_bucket,
    multiIf(_tu_copy = 1, ifNull(toString(`author_id`), ''), '') AS _tu_value,
    sum(_sign) AS _tu_rows
FROM ${database}.`chat_events_raw`
ARRAY JOIN arrayFilter((_tu_n, _tu_has) -> _tu_has, range(2), [1, isNotNull(`author_id`)]) AS _tu_copy
WHERE (event_type = 'created') AND (_sign < 0 OR NOT bitTest(_version, 61))
GROUP BY `_tu_distinct`, `environment_id`, `_tu_bucket`, `_tu_value`
HAVING _tu_rows != 0
