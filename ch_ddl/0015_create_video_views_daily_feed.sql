CREATE MATERIALIZED VIEW IF NOT EXISTS ${database}.`_tu_rollup_video_views_daily_feed`
TO ${database}.`_tu_rollup_video_views_daily` AS
SELECT
    toInt16(_tu_copy) AS _tu_distinct,
    `customer_id`,
    fromUnixTimestamp64Micro(toInt64(toUnixTimestamp64Micro(`started_at`) - positiveModulo(toUnixTimestamp64Micro(`started_at`), 86400000000)), 'UTC') AS _tu_bucket,
    multiIf(_tu_copy = 1, ifNull(toString(`viewer_id`), ''), '') AS _tu_value,
    sum(_sign) AS _tu_rows,
    sum(isNotNull(`rebuffer_ms`) * (_tu_copy = 0) * _sign) AS _tu_count_0,
    sum(toInt128(`rebuffer_ms`) * (_tu_copy = 0) * _sign) AS _tu_sum_0,
    sum(isNotNull(`watch_ms`) * (_tu_copy = 0) * _sign) AS _tu_count_1,
    sum(toInt128(`watch_ms`) * (_tu_copy = 0) * _sign) AS _tu_sum_1
FROM ${database}.`video_views_raw`
ARRAY JOIN arrayFilter((_tu_n, _tu_has) -> _tu_has, range(2), [1, isNotNull(`viewer_id`)]) AS _tu_copy
WHERE (_sign < 0 OR NOT bitTest(_version, 61))
GROUP BY `_tu_distinct`, `customer_id`, `_tu_bucket`, `_tu_value`
HAVING _tu_rows != 0 OR _tu_count_0 != 0 OR _tu_sum_0 != 0 OR _tu_count_1 != 0 OR _tu_sum_1 != 0
