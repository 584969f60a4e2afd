CREATE TABLE IF NOT EXISTS ${database}.`_tu_lookup_video_views_110a52`
(
    `viewer_id` Int64 CODEC(Delta, ZSTD(1)),
    `customer_id` Int32 CODEC(ZSTD(1)),
    `started_at` DateTime64(6, 'UTC') CODEC(Delta, ZSTD(1)),
    `id` UUID CODEC(ZSTD(1)),
    _tu_rows Int64 CODEC(ZSTD(1))
)
ENGINE = SummingMergeTree
ORDER BY (`viewer_id`, `customer_id`, `started_at`, `id`)
TTL toDateTime(least(greatest(ifNull(toInt64(toDate32(`started_at`)) + 94, 49000), 1), 49000) * 86400, 'UTC')
SETTINGS allow_nullable_key = 1, index_granularity = 1024
