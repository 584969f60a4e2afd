CREATE TABLE IF NOT EXISTS ${database}.`_tu_keys_webhook_events`
(
    `id` Int64 CODEC(Delta, ZSTD(1)),
    `team_id` Int32 CODEC(ZSTD(1)),
    `created_at` DateTime64(6, 'UTC') CODEC(Delta, ZSTD(1)),
    _tu_rows Int64 CODEC(ZSTD(1))
)
ENGINE = SummingMergeTree
ORDER BY (`id`, `team_id`, `created_at`)
SETTINGS allow_nullable_key = 1, index_granularity = 1024
