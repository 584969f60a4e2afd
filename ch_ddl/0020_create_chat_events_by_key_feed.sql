CREATE MATERIALIZED VIEW IF NOT EXISTS ${database}.`_tu_keys_chat_events_feed`
TO ${database}.`_tu_keys_chat_events` AS
SELECT
    `event_id`,
    `environment_id`,
    `happened_at`,
    sum(_sign) AS _tu_rows
FROM ${database}.`chat_events_raw`
GROUP BY `event_id`, `environment_id`, `happened_at`
HAVING _tu_rows != 0
