CREATE TABLE IF NOT EXISTS ${database}.`_tu_rollup_chat_usage_daily`
(
    `_tu_distinct` Int16 CODEC(Delta, ZSTD(1)),
    `environment_id` Nullable(Int32) CODEC(ZSTD(1)),
    `_tu_bucket` Nullable(DateTime64(6, 'UTC')) CODEC(Delta, ZSTD(1)),
    `_tu_value` String CODEC(ZSTD(1)),
    _tu_rows Int64 CODEC(ZSTD(1))
)
ENGINE = SummingMergeTree
ORDER BY (`_tu_distinct`, `environment_id`, `_tu_bucket`, `_tu_value`)
SETTINGS allow_nullable_key = 1, index_granularity = 8192
