CREATE TABLE IF NOT EXISTS ${database}.`webhook_events_raw`
(
    `id` Int64 CODEC(Delta, ZSTD(1)),
    `team_id` Int32 CODEC(Delta, ZSTD(1)),
    `endpoint_id` Int32 CODEC(ZSTD(1)),
    `event_type` LowCardinality(String) CODEC(ZSTD(1)),
    `status` LowCardinality(String) CODEC(ZSTD(1)),
    `attempts` Int16 CODEC(ZSTD(1)),
    `response_code` Nullable(Int16) CODEC(ZSTD(1)),
    `latency_ms` Nullable(Int32) CODEC(ZSTD(1)),
    `created_at` DateTime64(6, 'UTC') CODEC(Delta, ZSTD(1)),
    `finished_at` Nullable(DateTime64(6, 'UTC')) CODEC(Delta, ZSTD(1)),
    _sign Int8 CODEC(ZSTD(1)),
    _version UInt64 CODEC(ZSTD(1))
)
ENGINE = VersionedCollapsingMergeTree(_sign, _version)
ORDER BY (`team_id`, `created_at`, `id`)
SETTINGS allow_nullable_key = 1, index_granularity = 8192
