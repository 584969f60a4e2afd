CREATE TABLE IF NOT EXISTS ${database}.`chat_events_raw`
(
    `event_id` String CODEC(ZSTD(1)),
    `event_type` Nullable(String) CODEC(ZSTD(1)),
    `environment_id` Nullable(Int32) CODEC(Delta, ZSTD(1)),
    `channel_id` Nullable(Int32) CODEC(ZSTD(1)),
    `message_id` Nullable(Int64) CODEC(ZSTD(1)),
    `author_id` Nullable(Int64) CODEC(ZSTD(1)),
    `text_length` Nullable(Int32) CODEC(ZSTD(1)),
    `happened_at` Nullable(DateTime64(6, 'UTC')) CODEC(Delta, ZSTD(1)),
    `changed_at` Nullable(DateTime64(6, 'UTC')) CODEC(Delta, ZSTD(1)),
    _sign Int8 CODEC(ZSTD(1)),
    _version UInt64 CODEC(ZSTD(1))
)
ENGINE = VersionedCollapsingMergeTree(_sign, _version)
PARTITION BY toYYYYMM(toDate32(`happened_at`))
ORDER BY (`environment_id`, `happened_at`, `event_id`)
TTL toDateTime(least(greatest(ifNull(toInt64(toDate32(`happened_at`)) + 94, 49000), 1), 49000) * 86400, 'UTC')
SETTINGS allow_nullable_key = 1, index_granularity = 8192
