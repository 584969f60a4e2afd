CREATE TABLE IF NOT EXISTS ${database}.`_tu_keys_video_views`
(
    `id` UUID CODEC(ZSTD(1)),
    `customer_id` Int32 CODEC(ZSTD(1)),
    `started_at` DateTime64(6, 'UTC') CODEC(Delta, ZSTD(1)),
    _tu_rows Int64 CODEC(ZSTD(1))
)
ENGINE = SummingMergeTree
ORDER BY (`id`, `customer_id`, `started_at`)
TTL toDateTime(least(greatest(ifNull(toInt64(toDate32(`started_at`)) + 94, 49000), 1), 49000) * 86400, 'UTC')
SETTINGS allow_nullable_key = 1, index_granularity = 1024
