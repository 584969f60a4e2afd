CREATE TABLE IF NOT EXISTS ${database}.`chat_deliveries_raw`
(
    `message_id` Int64 CODEC(Delta, ZSTD(1)),
    `channel_id` Nullable(Int32) CODEC(ZSTD(1)),
    `sent_at` Nullable(DateTime64(6, 'UTC')) CODEC(Delta, ZSTD(1)),
    `delivered_at` Nullable(DateTime64(6, 'UTC')) CODEC(Delta, ZSTD(1)),
    `latency_ms` Nullable(Float64) CODEC(ZSTD(1)),
    _sign Int8 CODEC(ZSTD(1)),
    _version UInt64 CODEC(ZSTD(1))
)
ENGINE = VersionedCollapsingMergeTree(_sign, _version)
ORDER BY (`sent_at`, `message_id`)
SETTINGS allow_nullable_key = 1, index_granularity = 8192
