CREATE TABLE IF NOT EXISTS ${database}.`_tu_rollup_webhook_events_hourly`
(
    `team_id` Int32 CODEC(Delta, ZSTD(1)),
    `_tu_bucket` DateTime64(6, 'UTC') CODEC(Delta, ZSTD(1)),
    `status` LowCardinality(String) CODEC(ZSTD(1)),
    _tu_rows Int64 CODEC(ZSTD(1)),
    _tu_count_0 Int64 CODEC(ZSTD(1)),
    _tu_sum_0 Int128 CODEC(ZSTD(1)),
    _tu_count_1 Int64 CODEC(ZSTD(1)),
    _tu_sum_1 Int128 CODEC(ZSTD(1))
)
ENGINE = SummingMergeTree
ORDER BY (`team_id`, `_tu_bucket`, `status`)
SETTINGS allow_nullable_key = 1, index_granularity = 8192
