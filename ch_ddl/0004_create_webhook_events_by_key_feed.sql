CREATE MATERIALIZED VIEW IF NOT EXISTS ${database}.`_tu_keys_webhook_events_feed`
TO ${database}.`_tu_keys_webhook_events` AS
SELECT
    `id`,
    `team_id`,
    `created_at`,
    sum(_sign) AS _tu_rows
FROM ${database}.`webhook_events_raw`
GROUP BY `id`, `team_id`, `created_at`
HAVING _tu_rows != 0
