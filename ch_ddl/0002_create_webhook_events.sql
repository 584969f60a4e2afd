CREATE OR REPLACE VIEW ${database}.`webhook_events` AS
SELECT
    `id`,
    `team_id`,
    `endpoint_id`,
    `event_type`,
    `status`,
    `attempts`,
    `response_code`,
    `latency_ms`,
    `created_at`,
    `finished_at`
FROM ${database}.`webhook_events_raw` FINAL
WHERE _sign = 1
SETTINGS do_not_merge_across_partitions_select_final = 1
