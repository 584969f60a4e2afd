CREATE TABLE IF NOT EXISTS ${database}.`_tu_keys_chat_events`
(
    `event_id` String CODEC(ZSTD(1)),
    `environment_id` Nullable(Int32) CODEC(ZSTD(1)),
    `happened_at` Nullable(DateTime64(6, 'UTC')) CODEC(Delta, ZSTD(1)),
    _tu_rows Int64 CODEC(ZSTD(1))
)
ENGINE = SummingMergeTree
ORDER BY (`event_id`, `environment_id`, `happened_at`)
TTL toDateTime(least(greatest(ifNull(toInt64(toDate32(`happened_at`)) + 94, 49000), 1), 49000) * 86400, 'UTC')
SETTINGS allow_nullable_key = 1, index_granularity = 1024
