CREATE OR REPLACE VIEW ${database}.`chat_events` AS
SELECT
    `event_id`,
    `event_type`,
    `environment_id`,
    `channel_id`,
    `message_id`,
    `author_id`,
    `text_length`,
    `happened_at`,
    `changed_at`
FROM ${database}.`chat_events_raw` FINAL
WHERE _sign = 1
    AND (`happened_at` >= toDateTime64(toStartOfDay(now('UTC')) - toIntervalDay(90), 6, 'UTC') OR `happened_at` IS NULL)
SETTINGS do_not_merge_across_partitions_select_final = 1
