CREATE OR REPLACE VIEW ${database}.`chat_deliveries` AS
SELECT
    `message_id`,
    `channel_id`,
    `sent_at`,
    `delivered_at`,
    `latency_ms`
FROM ${database}.`chat_deliveries_raw` FINAL
WHERE _sign = 1
SETTINGS do_not_merge_across_partitions_select_final = 1
