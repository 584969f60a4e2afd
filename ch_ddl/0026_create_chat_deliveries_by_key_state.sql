CREATE TABLE IF NOT EXISTS ${database}.`_tu_keys_chat_deliveries`
(
    `message_id` Int64 CODEC(Delta, ZSTD(1)),
    `sent_at` Nullable(DateTime64(6, 'UTC')) CODEC(Delta, ZSTD(1)),
    _tu_rows Int64 CODEC(ZSTD(1))
)
ENGINE = SummingMergeTree
ORDER BY (`message_id`, `sent_at`)
SETTINGS allow_nullable_key = 1, index_granularity = 1024
