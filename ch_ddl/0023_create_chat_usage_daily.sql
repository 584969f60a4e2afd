CREATE OR REPLACE VIEW ${database}.`chat_usage_daily` AS
SELECT
    _tu_bucket AS bucket,
    `environment_id`,
    sumIf(_tu_rows, _tu_distinct = 0) AS `messages`,
    toInt64(countIf(_tu_distinct = 1 AND _tu_rows > 0)) AS `active_users`
FROM (
SELECT `_tu_distinct`, `environment_id`, `_tu_bucket`, `_tu_value`, sum(_tu_rows) AS _tu_rows
FROM ${database}.`_tu_rollup_chat_usage_daily`
GROUP BY `_tu_distinct`, `environment_id`, `_tu_bucket`, `_tu_value`
)
GROUP BY `_tu_bucket`, `environment_id`
HAVING sumIf(_tu_rows, _tu_distinct = 0) != 0
