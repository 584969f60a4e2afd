CREATE TABLE IF NOT EXISTS ${database}.`_tu_rollup_video_views_daily`
(
    `_tu_distinct` Int16 CODEC(Delta, ZSTD(1)),
    `customer_id` Int32 CODEC(ZSTD(1)),
    `_tu_bucket` DateTime64(6, 'UTC') CODEC(Delta, ZSTD(1)),
    `_tu_value` String CODEC(ZSTD(1)),
    _tu_rows Int64 CODEC(ZSTD(1)),
    _tu_count_0 Int64 CODEC(ZSTD(1)),
    _tu_sum_0 Int128 CODEC(ZSTD(1)),
    _tu_count_1 Int64 CODEC(ZSTD(1)),
    _tu_sum_1 Int128 CODEC(ZSTD(1))
)
ENGINE = SummingMergeTree
ORDER BY (`_tu_distinct`, `customer_id`, `_tu_bucket`, `_tu_value`)
SETTINGS allow_nullable_key = 1, index_granularity = 8192
