CREATE MATERIALIZED VIEW IF NOT EXISTS ${database}.`_tu_rollup_webhook_events_hourly_feed`
TO ${database}.`_tu_rollup_webhook_events_hourly` AS
SELECT
    `team_id`,
    fromUnixTimestamp64Micro(toInt64(toUnixTimestamp64Micro(`created_at`) - positiveModulo(toUnixTimestamp64Micro(`created_at`), 3600000000)), 'UTC') AS _tu_bucket,
    `status`,
    sum(_sign) AS _tu_rows,
    sum(isNotNull(`attempts`) * _sign) AS _tu_count_0,
    sum(toInt128(`attempts`) * _sign) AS _tu_sum_0,
    sum(isNotNull(`latency_ms`) * _sign) AS _tu_count_1,
    sum(toInt128(ifNull(`latency_ms`, 0)) * _sign) AS _tu_sum_1
FROM ${database}.`webhook_events_raw`
WHERE (_sign < 0 OR NOT bitTest(_version, 61))
GROUP BY `team_id`, `_tu_bucket`, `status`
HAVING _tu_rows != 0 OR _tu_count_0 != 0 OR _tu_sum_0 != 0 OR _tu_count_1 != 0 OR _tu_sum_1 != 0
