CREATE MATERIALIZED VIEW IF NOT EXISTS ${database}.`_tu_keys_chat_deliveries_feed`
TO ${database}.`_tu_keys_chat_deliveries` AS
SELECT
    `message_id`,
    `sent_at`,
    sum(_sign) AS _tu_rows
FROM ${database}.`chat_deliveries_raw`
GROUP BY `message_id`, `sent_at`
HAVING _tu_rows != 0
