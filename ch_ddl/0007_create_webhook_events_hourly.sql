CREATE OR REPLACE VIEW ${database}.`webhook_events_hourly` AS
SELECT
    _tu_bucket AS bucket,
    `team_id`,
    `status`,
    sum(_tu_rows) AS `events`,
    toFloat64(sum(_tu_sum_0)) / nullIf(sum(_tu_count_0), 0) AS `mean_attempts`,
    toFloat64(sum(_tu_sum_1)) / nullIf(sum(_tu_count_1), 0) AS `mean_latency_ms`
FROM ${database}.`_tu_rollup_webhook_events_hourly`
GROUP BY `_tu_bucket`, `team_id`, `status`
HAVING sum(_tu_rows) != 0
