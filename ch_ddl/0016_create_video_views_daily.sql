CREATE OR REPLACE VIEW ${database}.`video_views_daily` AS
SELECT
    _tu_bucket AS bucket,
    `customer_id`,
    sumIf(_tu_rows, _tu_distinct = 0) AS `views`,
    toInt64(countIf(_tu_distinct = 1 AND _tu_rows > 0)) AS `viewers`,
    toFloat64(if(sum(_tu_count_0) = 0, NULL, accurateCast(sum(_tu_sum_0), 'Nullable(Int64)'))) / nullIf(toFloat64(if(sum(_tu_count_1) = 0, NULL, accurateCast(sum(_tu_sum_1), 'Nullable(Int128)'))), 0) AS `rebuffer_ratio`
FROM (
SELECT `_tu_distinct`, `customer_id`, `_tu_bucket`, `_tu_value`, sum(_tu_rows) AS _tu_rows, sum(_tu_count_0) AS _tu_count_0, sum(_tu_sum_0) AS _tu_sum_0, sum(_tu_count_1) AS _tu_count_1, sum(_tu_sum_1) AS _tu_sum_1
FROM ${database}.`_tu_rollup_video_views_daily`
GROUP BY `_tu_distinct`, `customer_id`, `_tu_bucket`, `_tu_value`
)
GROUP BY `_tu_bucket`, `customer_id`
HAVING sumIf(_tu_rows, _tu_distinct = 0) != 0
