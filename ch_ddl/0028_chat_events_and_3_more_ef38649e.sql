-- trueup plan, format 2

-- step 1: drop chat_events_by_key feed
DROP VIEW IF EXISTS ${database}.`_tu_keys_chat_events_feed` SYNC;

-- step 2: drop chat_usage_daily feed
DROP VIEW IF EXISTS ${database}.`_tu_rollup_chat_usage_daily_feed` SYNC;

-- step 3: rebuild chat_events_raw
CREATE OR REPLACE TABLE ${database}.`chat_events_raw`
(
    `event_id` String CODEC(ZSTD(1)),
    `event_type` Nullable(String) CODEC(ZSTD(1)),
    `environment_id` Nullable(Int32) CODEC(Delta, ZSTD(1)),
    `channel_id` Nullable(Int32) CODEC(ZSTD(1)),
    `message_id` Int64 CODEC(Delta, ZSTD(1)),
    `author_id` Nullable(Int64) CODEC(ZSTD(1)),
    `text_length` Nullable(Int32) CODEC(ZSTD(1)),
    `happened_at` Nullable(DateTime64(6, 'UTC')) CODEC(Delta, ZSTD(1)),
    `changed_at` Nullable(DateTime64(6, 'UTC')) CODEC(Delta, ZSTD(1)),
    `edit_id` Nullable(Int64) CODEC(ZSTD(1)),
    _sign Int8 CODEC(ZSTD(1)),
    _version UInt64 CODEC(ZSTD(1))
)
ENGINE = VersionedCollapsingMergeTree(_sign, _version)
PARTITION BY toYYYYMM(toDate32(`happened_at`))
ORDER BY (`environment_id`, `happened_at`, `message_id`, `event_id`)
TTL toDateTime(least(greatest(ifNull(toInt64(toDate32(`happened_at`)) + 94, 49000), 1), 49000) * 86400, 'UTC')
SETTINGS allow_nullable_key = 1, index_granularity = 8192
AS SELECT * REPLACE (bitShiftRight(cityHash64(CAST(cityHash64(`event_id`, isNull(`event_type`), ifNull(`event_type`, defaultValueOfArgumentType(assumeNotNull(`event_type`))), isNull(`environment_id`), ifNull(`environment_id`, defaultValueOfArgumentType(assumeNotNull(`environment_id`))), isNull(`channel_id`), ifNull(`channel_id`, defaultValueOfArgumentType(assumeNotNull(`channel_id`))), `message_id`, isNull(`author_id`), ifNull(`author_id`, defaultValueOfArgumentType(assumeNotNull(`author_id`))), isNull(`text_length`), ifNull(`text_length`, defaultValueOfArgumentType(assumeNotNull(`text_length`))), isNull(`happened_at`), ifNull(`happened_at`, defaultValueOfArgumentType(assumeNotNull(`happened_at`))), isNull(`changed_at`), ifNull(`changed_at`, defaultValueOfArgumentType(assumeNotNull(`changed_at`))), isNull(`edit_id`), ifNull(`edit_id`, defaultValueOfArgumentType(assumeNotNull(`edit_id`)))) AS UInt64), _version), 3) AS _version) FROM (
SELECT
    `event_id` AS `event_id`,
    `event_type` AS `event_type`,
    `environment_id` AS `environment_id`,
    `channel_id` AS `channel_id`,
    accurateCastOrDefault(toString(`message_id`), 'Int64') AS `message_id`,
    `author_id` AS `author_id`,
    `text_length` AS `text_length`,
    `happened_at` AS `happened_at`,
    `changed_at` AS `changed_at`,
    defaultValueOfTypeName('Nullable(Int64)') AS `edit_id`,
    _sign,
    _version
FROM ${database}.`chat_events_raw` FINAL
WHERE _sign = 1
);

-- step 4: replace chat_events
CREATE OR REPLACE VIEW ${database}.`chat_events` AS
SELECT
    `event_id`,
    `event_type`,
    `environment_id`,
    `channel_id`,
    `message_id`,
    `author_id`,
    `text_length`,
    `happened_at`,
    `changed_at`,
    `edit_id`
FROM ${database}.`chat_events_raw` FINAL
WHERE _sign = 1
    AND (`happened_at` >= toDateTime64(toStartOfDay(now('UTC')) - toIntervalDay(90), 6, 'UTC') OR `happened_at` IS NULL)
SETTINGS do_not_merge_across_partitions_select_final = 1;

-- step 5: rebuild chat_events_by_key
CREATE OR REPLACE TABLE ${database}.`_tu_keys_chat_events`
(
    `message_id` Int64 CODEC(Delta, ZSTD(1)),
    `event_id` String CODEC(ZSTD(1)),
    `environment_id` Nullable(Int32) CODEC(ZSTD(1)),
    `happened_at` Nullable(DateTime64(6, 'UTC')) CODEC(Delta, ZSTD(1)),
    _tu_rows Int64 CODEC(ZSTD(1))
)
ENGINE = SummingMergeTree
ORDER BY (`message_id`, `event_id`, `environment_id`, `happened_at`)
TTL toDateTime(least(greatest(ifNull(toInt64(toDate32(`happened_at`)) + 94, 49000), 1), 49000) * 86400, 'UTC')
SETTINGS allow_nullable_key = 1, index_granularity = 1024
AS SELECT `message_id`, `event_id`, `environment_id`, `happened_at`, _sign AS _tu_rows FROM ${database}.`chat_events_raw`;

-- step 6: create chat_events_by_key feed
CREATE MATERIALIZED VIEW IF NOT EXISTS ${database}.`_tu_keys_chat_events_feed`
TO ${database}.`_tu_keys_chat_events` AS
SELECT
    `message_id`,
    `event_id`,
    `environment_id`,
    `happened_at`,
    sum(_sign) AS _tu_rows
FROM ${database}.`chat_events_raw`
GROUP BY `message_id`, `event_id`, `environment_id`, `happened_at`
HAVING _tu_rows != 0;

-- step 7: create chat_events_by_edit_id state
CREATE TABLE IF NOT EXISTS ${database}.`_tu_lookup_chat_events_b7fd10`
(
    `edit_id` Nullable(Int64) CODEC(Delta, ZSTD(1)),
    `environment_id` Nullable(Int32) CODEC(ZSTD(1)),
    `happened_at` Nullable(DateTime64(6, 'UTC')) CODEC(Delta, ZSTD(1)),
    `message_id` Int64 CODEC(ZSTD(1)),
    `event_id` String CODEC(ZSTD(1)),
    _tu_rows Int64 CODEC(ZSTD(1))
)
ENGINE = SummingMergeTree
ORDER BY (`edit_id`, `environment_id`, `happened_at`, `message_id`, `event_id`)
TTL toDateTime(least(greatest(ifNull(toInt64(toDate32(`happened_at`)) + 94, 49000), 1), 49000) * 86400, 'UTC')
SETTINGS allow_nullable_key = 1, index_granularity = 1024;

-- step 8: create chat_events_by_edit_id feed
CREATE MATERIALIZED VIEW IF NOT EXISTS ${database}.`_tu_lookup_chat_events_b7fd10_feed`
TO ${database}.`_tu_lookup_chat_events_b7fd10` AS
SELECT
    `edit_id`,
    `environment_id`,
    `happened_at`,
    `message_id`,
    `event_id`,
    sum(_sign) AS _tu_rows
FROM ${database}.`chat_events_raw`
GROUP BY `edit_id`, `environment_id`, `happened_at`, `message_id`, `event_id`
HAVING _tu_rows != 0;

-- step 9: create chat_events_by_channel_id state
CREATE TABLE IF NOT EXISTS ${database}.`_tu_lookup_chat_events_2d4bae`
(
    `channel_id` Nullable(Int32) CODEC(Delta, ZSTD(1)),
    `environment_id` Nullable(Int32) CODEC(ZSTD(1)),
    `happened_at` Nullable(DateTime64(6, 'UTC')) CODEC(Delta, ZSTD(1)),
    `message_id` Int64 CODEC(ZSTD(1)),
    `event_id` String CODEC(ZSTD(1)),
    _tu_rows Int64 CODEC(ZSTD(1))
)
ENGINE = SummingMergeTree
ORDER BY (`channel_id`, `environment_id`, `happened_at`, `message_id`, `event_id`)
TTL toDateTime(least(greatest(ifNull(toInt64(toDate32(`happened_at`)) + 94, 49000), 1), 49000) * 86400, 'UTC')
SETTINGS allow_nullable_key = 1, index_granularity = 1024;

-- step 10: create chat_events_by_channel_id feed
CREATE MATERIALIZED VIEW IF NOT EXISTS ${database}.`_tu_lookup_chat_events_2d4bae_feed`
TO ${database}.`_tu_lookup_chat_events_2d4bae` AS
SELECT
    `channel_id`,
    `environment_id`,
    `happened_at`,
    `message_id`,
    `event_id`,
    sum(_sign) AS _tu_rows
FROM ${database}.`chat_events_raw`
GROUP BY `channel_id`, `environment_id`, `happened_at`, `message_id`, `event_id`
HAVING _tu_rows != 0;

-- step 11: create chat_usage_daily feed
CREATE MATERIALIZED VIEW IF NOT EXISTS ${database}.`_tu_rollup_chat_usage_daily_feed`
TO ${database}.`_tu_rollup_chat_usage_daily` AS
SELECT
    toInt16(_tu_copy) AS _tu_distinct,
    `environment_id`,
    fromUnixTimestamp64Micro(toInt64(toUnixTimestamp64Micro(`happened_at`) - positiveModulo(toUnixTimestamp64Micro(`happened_at`), toInt64(86400000000))), 'UTC') AS _tu_bucket,
    multiIf(_tu_copy = 1, ifNull(toString(`author_id`), ''), '') AS _tu_value,
    sum(_sign) AS _tu_rows
FROM ${database}.`chat_events_raw`
ARRAY JOIN arrayFilter((_tu_n, _tu_has) -> _tu_has, range(2), [1, isNotNull(`author_id`)]) AS _tu_copy
WHERE (event_type = 'created') AND (_sign < 0 OR NOT bitTest(_version, 61))
GROUP BY `_tu_distinct`, `environment_id`, `_tu_bucket`, `_tu_value`
HAVING _tu_rows != 0;

-- step 12: create accounts_raw
CREATE TABLE IF NOT EXISTS ${database}.`accounts_raw`
(
    `id` Int32 CODEC(Delta, ZSTD(1)),
    `name` Nullable(String) CODEC(ZSTD(1)),
    `country` LowCardinality(Nullable(String)) CODEC(ZSTD(1)),
    `email` Nullable(String) CODEC(ZSTD(1)),
    `phone` Nullable(String) CODEC(ZSTD(1)),
    _sign Int8 CODEC(ZSTD(1)),
    _version UInt64 CODEC(ZSTD(1))
)
ENGINE = VersionedCollapsingMergeTree(_sign, _version)
ORDER BY (`id`)
SETTINGS allow_nullable_key = 1, index_granularity = 8192;

-- step 13: create accounts
CREATE OR REPLACE VIEW ${database}.`accounts` AS
SELECT
    `id`,
    `name`,
    `country`,
    `email`,
    `phone`
FROM ${database}.`accounts_raw` FINAL
WHERE _sign = 1
SETTINGS do_not_merge_across_partitions_select_final = 1;

-- step 14: create subscriptions_raw
CREATE TABLE IF NOT EXISTS ${database}.`subscriptions_raw`
(
    `id` Int32 CODEC(Delta, ZSTD(1)),
    `account_id` Int32 CODEC(Delta, ZSTD(1)),
    `plan` LowCardinality(String) CODEC(ZSTD(1)),
    `status` LowCardinality(String) CODEC(ZSTD(1)),
    `mrr` Decimal(8, 2) CODEC(ZSTD(1)),
    _sign Int8 CODEC(ZSTD(1)),
    _version UInt64 CODEC(ZSTD(1))
)
ENGINE = VersionedCollapsingMergeTree(_sign, _version)
ORDER BY (`account_id`, `id`)
SETTINGS allow_nullable_key = 1, index_granularity = 8192;

-- step 15: create subscriptions
CREATE OR REPLACE VIEW ${database}.`subscriptions` AS
SELECT
    `id`,
    `account_id`,
    `plan`,
    `status`,
    `mrr`
FROM ${database}.`subscriptions_raw` FINAL
WHERE _sign = 1
SETTINGS do_not_merge_across_partitions_select_final = 1;

-- step 16: create subscriptions_by_key state
CREATE TABLE IF NOT EXISTS ${database}.`_tu_keys_subscriptions`
(
    `id` Int32 CODEC(Delta, ZSTD(1)),
    `account_id` Int32 CODEC(ZSTD(1)),
    _tu_rows Int64 CODEC(ZSTD(1))
)
ENGINE = SummingMergeTree
ORDER BY (`id`, `account_id`)
SETTINGS allow_nullable_key = 1, index_granularity = 1024;

-- step 17: create subscriptions_by_key feed
CREATE MATERIALIZED VIEW IF NOT EXISTS ${database}.`_tu_keys_subscriptions_feed`
TO ${database}.`_tu_keys_subscriptions` AS
SELECT
    `id`,
    `account_id`,
    sum(_sign) AS _tu_rows
FROM ${database}.`subscriptions_raw`
GROUP BY `id`, `account_id`
HAVING _tu_rows != 0;

-- step 18: create subscriptions_history state
CREATE TABLE IF NOT EXISTS ${database}.`_tu_history_subscriptions`
(
    `id` Int32 CODEC(Delta, ZSTD(1)),
    `account_id` Nullable(Int32) CODEC(ZSTD(1)),
    `plan` LowCardinality(Nullable(String)) CODEC(ZSTD(1)),
    `status` LowCardinality(Nullable(String)) CODEC(ZSTD(1)),
    `mrr` Nullable(Decimal(8, 2)) CODEC(ZSTD(1)),
    `_tu_at` Int64 CODEC(ZSTD(1)),
    `_tu_kind` UInt8 CODEC(ZSTD(1)),
    `_tu_position` Int64 CODEC(ZSTD(1)),
    `_tu_exact` Bool CODEC(ZSTD(1)),
    `_tu_stamp` UInt64 CODEC(ZSTD(1))
)
ENGINE = ReplacingMergeTree(_tu_stamp)
ORDER BY (`id`, `_tu_at`)
SETTINGS allow_nullable_key = 1, index_granularity = 8192;

-- step 19: create subscriptions_history
CREATE OR REPLACE VIEW ${database}.`subscriptions_history` AS
SELECT
    `id`, `account_id`, `plan`, `status`, `mrr`,
    fromUnixTimestamp64Micro(_tu_at, 'UTC') AS valid_from,
    fromUnixTimestamp64Micro(_tu_until, 'UTC') AS valid_to,
    _tu_exact AS exact
FROM (
SELECT `id`, `account_id`, `plan`, `status`, `mrr`, _tu_at, _tu_kind, _tu_exact, leadInFrame(toNullable(_tu_at)) OVER (PARTITION BY `id` ORDER BY _tu_at ROWS BETWEEN CURRENT ROW AND 1 FOLLOWING) AS _tu_until
FROM ${database}.`_tu_history_subscriptions` FINAL WHERE _tu_kind != 0
)
WHERE _tu_kind = 1;

-- step 20: create api_calls_raw
CREATE TABLE IF NOT EXISTS ${database}.`api_calls_raw`
(
    `id` Int64 CODEC(Delta, ZSTD(1)),
    `account_id` Int32 CODEC(Delta, ZSTD(1)),
    `user_id` Int32 CODEC(ZSTD(1)),
    `status_code` Int16 CODEC(ZSTD(1)),
    `ms` Int32 CODEC(ZSTD(1)),
    `tags` Array(Nullable(String)) CODEC(ZSTD(1)),
    `called_at` DateTime64(6, 'UTC') CODEC(Delta, ZSTD(1)),
    `model` Nullable(String) CODEC(ZSTD(1)),
    `tokens` Nullable(Int32) CODEC(ZSTD(1)),
    `failed` Nullable(Bool) CODEC(ZSTD(1)),
    _sign Int8 CODEC(ZSTD(1)),
    _version UInt64 CODEC(ZSTD(1))
)
ENGINE = VersionedCollapsingMergeTree(_sign, _version)
ORDER BY (`account_id`, `called_at`, `id`)
SETTINGS allow_nullable_key = 1, index_granularity = 8192;

-- step 21: create api_calls
CREATE OR REPLACE VIEW ${database}.`api_calls` AS
SELECT
    `id`,
    `account_id`,
    `user_id`,
    `status_code`,
    `ms`,
    `tags`,
    `called_at`,
    `model`,
    `tokens`,
    `failed`
FROM ${database}.`api_calls_raw` FINAL
WHERE _sign = 1
SETTINGS do_not_merge_across_partitions_select_final = 1;

-- step 22: create api_calls_by_key state
CREATE TABLE IF NOT EXISTS ${database}.`_tu_keys_api_calls`
(
    `id` Int64 CODEC(Delta, ZSTD(1)),
    `account_id` Int32 CODEC(ZSTD(1)),
    `called_at` DateTime64(6, 'UTC') CODEC(Delta, ZSTD(1)),
    _tu_rows Int64 CODEC(ZSTD(1))
)
ENGINE = SummingMergeTree
ORDER BY (`id`, `account_id`, `called_at`)
SETTINGS allow_nullable_key = 1, index_granularity = 1024;

-- step 23: create api_calls_by_key feed
CREATE MATERIALIZED VIEW IF NOT EXISTS ${database}.`_tu_keys_api_calls_feed`
TO ${database}.`_tu_keys_api_calls` AS
SELECT
    `id`,
    `account_id`,
    `called_at`,
    sum(_sign) AS _tu_rows
FROM ${database}.`api_calls_raw`
GROUP BY `id`, `account_id`, `called_at`
HAVING _tu_rows != 0;

-- step 24: create api_calls_daily state
CREATE TABLE IF NOT EXISTS ${database}.`_tu_rollup_api_calls_daily`
(
    `_tu_distinct` Int16 CODEC(Delta, ZSTD(1)),
    `account_id` Int32 CODEC(ZSTD(1)),
    `_tu_bucket` DateTime64(6, 'UTC') CODEC(Delta, ZSTD(1)),
    `model` Nullable(String) CODEC(ZSTD(1)),
    `_tu_ranked_0` Int64 CODEC(ZSTD(1)),
    _tu_rows Int64 CODEC(ZSTD(1)),
    _tu_count_0 Int64 CODEC(ZSTD(1))
)
ENGINE = SummingMergeTree
ORDER BY (`_tu_distinct`, `account_id`, `_tu_bucket`, `model`, `_tu_ranked_0`)
SETTINGS allow_nullable_key = 1, index_granularity = 8192;

-- step 25: create api_calls_daily feed
CREATE MATERIALIZED VIEW IF NOT EXISTS ${database}.`_tu_rollup_api_calls_daily_feed`
TO ${database}.`_tu_rollup_api_calls_daily` AS
SELECT
    toInt16(_tu_copy) AS _tu_distinct,
    `account_id`,
    if(toDate32(fromUnixTimestamp64Micro(toInt64(toUnixTimestamp64Micro(greatest(toTimeZone(toDateTime64(toDate32(fromUnixTimestamp64Micro(toInt64(toUnixTimestamp64Micro(`called_at`) - positiveModulo(toUnixTimestamp64Micro(`called_at`), 1000000)), 'UTC'), 'Asia/Kolkata'), 6, 'Asia/Kolkata'), 'UTC'), fromUnixTimestamp64Micro(toInt64(toUnixTimestamp64Micro(`called_at`) - positiveModulo(toUnixTimestamp64Micro(`called_at`), toInt64(86400000000))), 'UTC'))) - positiveModulo(toUnixTimestamp64Micro(greatest(toTimeZone(toDateTime64(toDate32(fromUnixTimestamp64Micro(toInt64(toUnixTimestamp64Micro(`called_at`) - positiveModulo(toUnixTimestamp64Micro(`called_at`), 1000000)), 'UTC'), 'Asia/Kolkata'), 6, 'Asia/Kolkata'), 'UTC'), fromUnixTimestamp64Micro(toInt64(toUnixTimestamp64Micro(`called_at`) - positiveModulo(toUnixTimestamp64Micro(`called_at`), toInt64(86400000000))), 'UTC'))), 1000000)), 'UTC'), 'Asia/Kolkata') = toDate32(fromUnixTimestamp64Micro(toInt64(toUnixTimestamp64Micro(`called_at`) - positiveModulo(toUnixTimestamp64Micro(`called_at`), 1000000)), 'UTC'), 'Asia/Kolkata') AND greatest(toTimeZone(toDateTime64(toDate32(fromUnixTimestamp64Micro(toInt64(toUnixTimestamp64Micro(`called_at`) - positiveModulo(toUnixTimestamp64Micro(`called_at`), 1000000)), 'UTC'), 'Asia/Kolkata'), 6, 'Asia/Kolkata'), 'UTC'), fromUnixTimestamp64Micro(toInt64(toUnixTimestamp64Micro(`called_at`) - positiveModulo(toUnixTimestamp64Micro(`called_at`), toInt64(86400000000))), 'UTC')) <= `called_at`, greatest(toTimeZone(toDateTime64(toDate32(fromUnixTimestamp64Micro(toInt64(toUnixTimestamp64Micro(`called_at`) - positiveModulo(toUnixTimestamp64Micro(`called_at`), 1000000)), 'UTC'), 'Asia/Kolkata'), 6, 'Asia/Kolkata'), 'UTC'), fromUnixTimestamp64Micro(toInt64(toUnixTimestamp64Micro(`called_at`) - positiveModulo(toUnixTimestamp64Micro(`called_at`), toInt64(86400000000))), 'UTC')), `called_at`) AS _tu_bucket,
    `model`,
    if(_tu_copy = 1, CAST(toInt64(least(intDiv(toUInt64(abs(ifNull(`ms`, CAST('0' AS Int32)))) + intDiv(greatest(intDiv(roundDown(toUInt64(abs(ifNull(`ms`, CAST('0' AS Int32)))), [1, 10, 100, 1000, 10000, 100000, 1000000, 10000000, 100000000, 1000000000, 10000000000, 100000000000, 1000000000000, 10000000000000, 100000000000000, 1000000000000000, 10000000000000000, 100000000000000000, 1000000000000000000]), 10), 1), 2), greatest(intDiv(roundDown(toUInt64(abs(ifNull(`ms`, CAST('0' AS Int32)))), [1, 10, 100, 1000, 10000, 100000, 1000000, 10000000, 100000000, 1000000000, 10000000000, 100000000000, 1000000000000, 10000000000000, 100000000000000, 1000000000000000, 10000000000000000, 100000000000000000, 1000000000000000000]), 10), 1)) * greatest(intDiv(roundDown(toUInt64(abs(ifNull(`ms`, CAST('0' AS Int32)))), [1, 10, 100, 1000, 10000, 100000, 1000000, 10000000, 100000000, 1000000000, 10000000000, 100000000000, 1000000000000, 10000000000000, 100000000000000, 1000000000000000, 10000000000000000, 100000000000000000, 1000000000000000000]), 10), 1), 9223372036854775807)) * sign(ifNull(`ms`, CAST('0' AS Int32))) AS Int64), CAST('0' AS Int64)) AS _tu_ranked_0,
    sum(_sign) AS _tu_rows,
    sum(isNotNull(if((`failed` = CAST('true' AS Bool)), 1, NULL)) * (_tu_copy = 0) * _sign) AS _tu_count_0
FROM ${database}.`api_calls_raw`
ARRAY JOIN arrayFilter((_tu_n, _tu_has) -> _tu_has, range(2), [1, isNotNull(`ms`)]) AS _tu_copy
WHERE (_sign < 0 OR NOT bitTest(_version, 61))
GROUP BY `_tu_distinct`, `account_id`, `_tu_bucket`, `model`, `_tu_ranked_0`
HAVING _tu_rows != 0 OR _tu_count_0 != 0;

-- step 26: create api_calls_daily
CREATE OR REPLACE VIEW ${database}.`api_calls_daily` AS
SELECT
    _tu_start AS bucket,
    `account_id`,
    `model`,
    sumIf(_tu_rows, _tu_distinct = 0) AS `calls`,
    toFloat64(sum(_tu_count_0)) / nullIf(toFloat64(sumIf(_tu_rows, _tu_distinct = 0)), 0) AS `errors`,
    maxOrNull(if(_tu_distinct = 1 AND _tu_rows > 0, _tu_ranked_0, NULL)) AS `slowest_ms`,
    multiIf(sumIf(_tu_rows, _tu_distinct = 1 AND _tu_rows > 0) = 0, NULL, ((0.95 * (sumIf(_tu_rows, _tu_distinct = 1 AND _tu_rows > 0) - 1)) - floor((0.95 * (sumIf(_tu_rows, _tu_distinct = 1 AND _tu_rows > 0) - 1)))) = 0, arraySort(groupArrayIf(toFloat64(_tu_ranked_0), _tu_distinct = 1 AND _tu_rows > 0))[arrayFirstIndex(_tu_n -> _tu_n > floor((0.95 * (sumIf(_tu_rows, _tu_distinct = 1 AND _tu_rows > 0) - 1))), arrayCumSum(arraySort((_tu_n, _tu_v) -> _tu_v, groupArrayIf(_tu_rows, _tu_distinct = 1 AND _tu_rows > 0), groupArrayIf(toFloat64(_tu_ranked_0), _tu_distinct = 1 AND _tu_rows > 0))))], arraySort(groupArrayIf(toFloat64(_tu_ranked_0), _tu_distinct = 1 AND _tu_rows > 0))[arrayFirstIndex(_tu_n -> _tu_n > floor((0.95 * (sumIf(_tu_rows, _tu_distinct = 1 AND _tu_rows > 0) - 1))), arrayCumSum(arraySort((_tu_n, _tu_v) -> _tu_v, groupArrayIf(_tu_rows, _tu_distinct = 1 AND _tu_rows > 0), groupArrayIf(toFloat64(_tu_ranked_0), _tu_distinct = 1 AND _tu_rows > 0))))] + ((0.95 * (sumIf(_tu_rows, _tu_distinct = 1 AND _tu_rows > 0) - 1)) - floor((0.95 * (sumIf(_tu_rows, _tu_distinct = 1 AND _tu_rows > 0) - 1)))) * (arraySort(groupArrayIf(toFloat64(_tu_ranked_0), _tu_distinct = 1 AND _tu_rows > 0))[arrayFirstIndex(_tu_n -> _tu_n > ceil((0.95 * (sumIf(_tu_rows, _tu_distinct = 1 AND _tu_rows > 0) - 1))), arrayCumSum(arraySort((_tu_n, _tu_v) -> _tu_v, groupArrayIf(_tu_rows, _tu_distinct = 1 AND _tu_rows > 0), groupArrayIf(toFloat64(_tu_ranked_0), _tu_distinct = 1 AND _tu_rows > 0))))] - arraySort(groupArrayIf(toFloat64(_tu_ranked_0), _tu_distinct = 1 AND _tu_rows > 0))[arrayFirstIndex(_tu_n -> _tu_n > floor((0.95 * (sumIf(_tu_rows, _tu_distinct = 1 AND _tu_rows > 0) - 1))), arrayCumSum(arraySort((_tu_n, _tu_v) -> _tu_v, groupArrayIf(_tu_rows, _tu_distinct = 1 AND _tu_rows > 0), groupArrayIf(toFloat64(_tu_ranked_0), _tu_distinct = 1 AND _tu_rows > 0))))])) AS `p95_ms`
FROM (
SELECT `_tu_distinct`, `account_id`, `_tu_start`, `model`, `_tu_ranked_0`, sum(_tu_rows) AS _tu_rows, sum(_tu_count_0) AS _tu_count_0
FROM (
SELECT toTimeZone(addHours(toDateTime64(toDate32(fromUnixTimestamp64Micro(toInt64(toUnixTimestamp64Micro(`_tu_bucket`) - positiveModulo(toUnixTimestamp64Micro(`_tu_bucket`), 1000000)), 'UTC'), 'Asia/Kolkata'), 6, 'Asia/Kolkata'), toHour(addHours(toDateTime64(toDate32(fromUnixTimestamp64Micro(toInt64(toUnixTimestamp64Micro(`_tu_bucket`) - positiveModulo(toUnixTimestamp64Micro(`_tu_bucket`), 1000000)), 'UTC'), 'Asia/Kolkata'), 6, 'Asia/Kolkata'), 1)) = 0), 'UTC') AS _tu_start, `_tu_distinct`, `account_id`, `model`, `_tu_ranked_0`, `_tu_rows`, `_tu_count_0`
FROM ${database}.`_tu_rollup_api_calls_daily`
)
GROUP BY `_tu_distinct`, `account_id`, `_tu_start`, `model`, `_tu_ranked_0`
)
GROUP BY `_tu_start`, `account_id`, `model`
HAVING sumIf(_tu_rows, _tu_distinct = 0) != 0;

-- step 27: create api_calls_by_tag state
CREATE TABLE IF NOT EXISTS ${database}.`_tu_rollup_api_calls_by_tag`
(
    `account_id` Int32 CODEC(Delta, ZSTD(1)),
    `_tu_bucket` DateTime64(6, 'UTC') CODEC(Delta, ZSTD(1)),
    `_tu_each_0` Nullable(String) CODEC(ZSTD(1)),
    _tu_rows Int64 CODEC(ZSTD(1)),
    _tu_count_0 Int64 CODEC(ZSTD(1)),
    _tu_sum_0 Int128 CODEC(ZSTD(1))
)
ENGINE = SummingMergeTree
ORDER BY (`account_id`, `_tu_bucket`, `_tu_each_0`)
SETTINGS allow_nullable_key = 1, index_granularity = 8192;

-- step 28: create api_calls_by_tag feed
CREATE MATERIALIZED VIEW IF NOT EXISTS ${database}.`_tu_rollup_api_calls_by_tag_feed`
TO ${database}.`_tu_rollup_api_calls_by_tag` AS
SELECT
    `account_id`,
    fromUnixTimestamp64Micro(toInt64(toUnixTimestamp64Micro(`called_at`) - positiveModulo(toUnixTimestamp64Micro(`called_at`), toInt64(86400000000))), 'UTC') AS _tu_bucket,
    _tu_element_0 AS _tu_each_0,
    sum(_sign) AS _tu_rows,
    sum(isNotNull(`tokens`) * _sign) AS _tu_count_0,
    sum(toInt128(ifNull(`tokens`, 0)) * _sign) AS _tu_sum_0
FROM ${database}.`api_calls_raw`
ARRAY JOIN arrayFilter((_tu_x, _tu_nth) -> _tu_nth = 1, `tags`, arrayEnumerateUniq(`tags`)) AS _tu_element_0
WHERE (_sign < 0 OR NOT bitTest(_version, 61))
GROUP BY `account_id`, `_tu_bucket`, `_tu_each_0`
HAVING _tu_rows != 0 OR _tu_count_0 != 0 OR _tu_sum_0 != 0;

-- step 29: create api_calls_by_tag
CREATE OR REPLACE VIEW ${database}.`api_calls_by_tag` AS
SELECT
    _tu_start AS bucket,
    `account_id`,
    _tu_each_0 AS `tags`,
    if(sum(_tu_count_0) = 0, NULL, accurateCast(sum(_tu_sum_0), 'Nullable(Int64)')) AS `tokens`
FROM (
SELECT toDateTime64(subtractDays(toDate32(fromUnixTimestamp64Micro(toInt64(toUnixTimestamp64Micro(`_tu_bucket`) - positiveModulo(toUnixTimestamp64Micro(`_tu_bucket`), toInt64(86400000000))), 'UTC')), toDayOfWeek(toDate32(fromUnixTimestamp64Micro(toInt64(toUnixTimestamp64Micro(`_tu_bucket`) - positiveModulo(toUnixTimestamp64Micro(`_tu_bucket`), toInt64(86400000000))), 'UTC'))) - 1), 6, 'UTC') AS _tu_start, `account_id`, `_tu_each_0`, `_tu_rows`, `_tu_count_0`, `_tu_sum_0`
FROM ${database}.`_tu_rollup_api_calls_by_tag`
)
GROUP BY `_tu_start`, `account_id`, `_tu_each_0`
HAVING sum(_tu_rows) != 0;

-- step 30: create api_bill state
CREATE TABLE IF NOT EXISTS ${database}.`_tu_rollup_api_bill`
(
    `_tu_distinct` Int16 CODEC(Delta, ZSTD(1)),
    `account_id` Int32 CODEC(ZSTD(1)),
    `_tu_bucket` DateTime64(6, 'UTC') CODEC(Delta, ZSTD(1)),
    `_tu_value` String CODEC(ZSTD(1)),
    _tu_rows Int64 CODEC(ZSTD(1)),
    _tu_count_0 Int64 CODEC(ZSTD(1)),
    _tu_sum_0 Int128 CODEC(ZSTD(1))
)
ENGINE = SummingMergeTree
ORDER BY (`_tu_distinct`, `account_id`, `_tu_bucket`, `_tu_value`)
SETTINGS allow_nullable_key = 1, index_granularity = 8192;

-- step 31: create api_bill feed
CREATE MATERIALIZED VIEW IF NOT EXISTS ${database}.`_tu_rollup_api_bill_feed`
TO ${database}.`_tu_rollup_api_bill` AS
SELECT
    toInt16(_tu_copy) AS _tu_distinct,
    `account_id`,
    fromUnixTimestamp64Micro(toInt64(toUnixTimestamp64Micro(`called_at`) - positiveModulo(toUnixTimestamp64Micro(`called_at`), toInt64(86400000000))), 'UTC') AS _tu_bucket,
    multiIf(_tu_copy = 1, ifNull(toString(`user_id`), ''), '') AS _tu_value,
    sum(_sign) AS _tu_rows,
    sum(isNotNull(`tokens`) * (_tu_copy = 0) * _sign) AS _tu_count_0,
    sum(toInt128(ifNull(`tokens`, 0)) * (_tu_copy = 0) * _sign) AS _tu_sum_0
FROM ${database}.`api_calls_raw`
ARRAY JOIN arrayFilter((_tu_n, _tu_has) -> _tu_has, range(2), [1, isNotNull(`user_id`)]) AS _tu_copy
WHERE (_sign < 0 OR NOT bitTest(_version, 61))
GROUP BY `_tu_distinct`, `account_id`, `_tu_bucket`, `_tu_value`
HAVING _tu_rows != 0 OR _tu_count_0 != 0 OR _tu_sum_0 != 0;

-- step 32: create api_bill
CREATE OR REPLACE VIEW ${database}.`api_bill` AS
SELECT
    _tu_start AS bucket,
    `account_id`,
    sumIf(_tu_rows, _tu_distinct = 0) AS `calls`,
    if(sum(_tu_count_0) = 0, NULL, accurateCast(sum(_tu_sum_0), 'Nullable(Int64)')) AS `tokens`,
    toInt64(countIf(_tu_distinct = 1 AND _tu_rows > 0)) AS `seats`
FROM (
SELECT `_tu_distinct`, `account_id`, `_tu_start`, `_tu_value`, sum(_tu_rows) AS _tu_rows, sum(_tu_count_0) AS _tu_count_0, sum(_tu_sum_0) AS _tu_sum_0
FROM (
SELECT toDateTime64(subtractDays(toDate32(fromUnixTimestamp64Micro(toInt64(toUnixTimestamp64Micro(`_tu_bucket`) - positiveModulo(toUnixTimestamp64Micro(`_tu_bucket`), toInt64(86400000000))), 'UTC')), toDayOfMonth(toDate32(fromUnixTimestamp64Micro(toInt64(toUnixTimestamp64Micro(`_tu_bucket`) - positiveModulo(toUnixTimestamp64Micro(`_tu_bucket`), toInt64(86400000000))), 'UTC'))) - 1), 6, 'UTC') AS _tu_start, `_tu_distinct`, `account_id`, `_tu_value`, `_tu_rows`, `_tu_count_0`, `_tu_sum_0`
FROM ${database}.`_tu_rollup_api_bill`
)
GROUP BY `_tu_distinct`, `account_id`, `_tu_start`, `_tu_value`
)
GROUP BY `_tu_start`, `account_id`
HAVING sumIf(_tu_rows, _tu_distinct = 0) != 0;

-- step 33: create api_bill_closed state
CREATE TABLE IF NOT EXISTS ${database}.`_tu_closed_api_bill`
(
    `account_id` Nullable(Int32) CODEC(Delta, ZSTD(1)),
    `_tu_attempt` UInt64 CODEC(ZSTD(1)),
    `_tu_close` String CODEC(ZSTD(1)),
    `_tu_adjustment` Bool CODEC(ZSTD(1)),
    `_tu_bucket` DateTime64(6, 'UTC') CODEC(ZSTD(1)),
    `_tu_amount_0` Decimal(76, 0) CODEC(ZSTD(1)),
    `_tu_amount_1` Decimal(76, 0) CODEC(ZSTD(1)),
    `_tu_amount_2` Decimal(76, 0) CODEC(ZSTD(1))
)
ENGINE = MergeTree
ORDER BY (`account_id`, `_tu_attempt`, `_tu_bucket`)
SETTINGS allow_nullable_key = 1, index_granularity = 8192;

-- step 34: create api_bill_closed
CREATE OR REPLACE VIEW ${database}.`api_bill_closed` AS
SELECT
    _tu_close AS close,
    _tu_adjustment AS adjustment,
    _tu_bucket AS bucket,
    `account_id`,
    accurateCast(_tu_amount_0, 'Int64') AS `calls`,
    accurateCast(_tu_amount_2, 'Int64') AS `tokens`,
    accurateCast(_tu_amount_1, 'Int64') AS `seats`
FROM ${database}.`_tu_closed_api_bill` WHERE has(tupleElement((SELECT tuple(groupArray(JSONExtractUInt(_tu_receipt, 'attempt')), maxOrNull(JSONExtractInt(_tu_receipt, 'edge'))) FROM (SELECT argMax(value, stamp) AS _tu_receipt FROM ${database}.`_tu_ledger` WHERE kind = 'close' AND name = 'api_bill' GROUP BY item HAVING _tu_receipt != '')), 1), _tu_attempt);

-- step 35: create api_bill_adjustments
CREATE OR REPLACE VIEW ${database}.`api_bill_adjustments` AS
SELECT
    _tu_bucket AS bucket,
    `account_id`,
    accurateCast(_tu_amount_0, 'Int64') AS `calls`,
    accurateCast(_tu_amount_2, 'Int64') AS `tokens`,
    accurateCast(_tu_amount_1, 'Int64') AS `seats`
FROM (
SELECT `_tu_bucket`, `account_id`, sum(_tu_amount_0) AS _tu_amount_0, sum(_tu_amount_1) AS _tu_amount_1, sum(_tu_amount_2) AS _tu_amount_2 FROM (
SELECT assumeNotNull(bucket) AS _tu_bucket, `account_id`, CAST(toString(ifNull(`calls`, 0)) AS Decimal(76, 0)) AS _tu_amount_0, CAST(toString(ifNull(`seats`, 0)) AS Decimal(76, 0)) AS _tu_amount_1, CAST(toString(ifNull(`tokens`, 0)) AS Decimal(76, 0)) AS _tu_amount_2 FROM (
SELECT
    _tu_start AS bucket,
    `account_id`,
    sumIf(_tu_rows, _tu_distinct = 0) AS `calls`,
    if(sum(_tu_count_0) = 0, NULL, accurateCast(sum(_tu_sum_0), 'Nullable(Int64)')) AS `tokens`,
    toInt64(countIf(_tu_distinct = 1 AND _tu_rows > 0)) AS `seats`
FROM (
SELECT `_tu_distinct`, `account_id`, `_tu_start`, `_tu_value`, sum(_tu_rows) AS _tu_rows, sum(_tu_count_0) AS _tu_count_0, sum(_tu_sum_0) AS _tu_sum_0
FROM (
SELECT toDateTime64(subtractDays(toDate32(fromUnixTimestamp64Micro(toInt64(toUnixTimestamp64Micro(`_tu_bucket`) - positiveModulo(toUnixTimestamp64Micro(`_tu_bucket`), toInt64(86400000000))), 'UTC')), toDayOfMonth(toDate32(fromUnixTimestamp64Micro(toInt64(toUnixTimestamp64Micro(`_tu_bucket`) - positiveModulo(toUnixTimestamp64Micro(`_tu_bucket`), toInt64(86400000000))), 'UTC'))) - 1), 6, 'UTC') AS _tu_start, `_tu_distinct`, `account_id`, `_tu_value`, `_tu_rows`, `_tu_count_0`, `_tu_sum_0`
FROM ${database}.`_tu_rollup_api_bill`
)
GROUP BY `_tu_distinct`, `account_id`, `_tu_start`, `_tu_value`
)
GROUP BY `_tu_start`, `account_id`
HAVING sumIf(_tu_rows, _tu_distinct = 0) != 0
)
WHERE isNotNull(bucket) AND toUnixTimestamp64Micro(_tu_bucket) < tupleElement((SELECT tuple(groupArray(JSONExtractUInt(_tu_receipt, 'attempt')), maxOrNull(JSONExtractInt(_tu_receipt, 'edge'))) FROM (SELECT argMax(value, stamp) AS _tu_receipt FROM ${database}.`_tu_ledger` WHERE kind = 'close' AND name = 'api_bill' GROUP BY item HAVING _tu_receipt != '')), 2)
UNION ALL
SELECT `_tu_bucket`, `account_id`, negate(_tu_amount_0), negate(_tu_amount_1), negate(_tu_amount_2) FROM ${database}.`_tu_closed_api_bill` WHERE has(tupleElement((SELECT tuple(groupArray(JSONExtractUInt(_tu_receipt, 'attempt')), maxOrNull(JSONExtractInt(_tu_receipt, 'edge'))) FROM (SELECT argMax(value, stamp) AS _tu_receipt FROM ${database}.`_tu_ledger` WHERE kind = 'close' AND name = 'api_bill' GROUP BY item HAVING _tu_receipt != '')), 1), _tu_attempt)
)
GROUP BY `_tu_bucket`, `account_id`
HAVING _tu_amount_0 != 0 OR _tu_amount_1 != 0 OR _tu_amount_2 != 0
);

-- step 36: create rows behind api_bill state
CREATE TABLE IF NOT EXISTS ${database}.`_tu_behind_api_bill`
(
    `account_id` Nullable(Int32) CODEC(ZSTD(1)),
    `id` Nullable(Int64) CODEC(ZSTD(1)),
    `user_id` Nullable(Int32) CODEC(ZSTD(1)),
    `_tu_day` Date32 CODEC(ZSTD(1)),
    `_tu_bucket` DateTime64(6, 'UTC') CODEC(ZSTD(1)),
    `_tu_amount_0` Int64 CODEC(ZSTD(1)),
    `_tu_amount_1` Int64 CODEC(ZSTD(1)),
    `_tu_amount_2` Int64 CODEC(ZSTD(1)),
    `_tu_sign` Int64 CODEC(ZSTD(1)),
    `_tu_attempt` UInt64 CODEC(ZSTD(1)),
    `_tu_listed` Bool CODEC(ZSTD(1)),
    `_tu_expires` Nullable(Date32) CODEC(ZSTD(1))
)
ENGINE = MergeTree
ORDER BY (`_tu_attempt`, `_tu_listed`, `_tu_day`)
SETTINGS allow_nullable_key = 1, index_granularity = 8192;

-- stage: {"table":"chat_events","end":"e3e9bb648b5a","builds":["#1","#2","#3","#4","#5","#6","#7","#8","#9","#10","#11"],"layout":{"name":"chat_events","source":"app","relation":"(\n-- Postgres SQL. Each row carries the keys of its message, its channel and its edit, and each of them reaches an index.\nwith events as (\n    select\n        'created-' || id as event_id,\n        'created' as event_type,\n        id as message_id,\n        null::bigint as edit_id,\n        created_at as happened_at\n    from \"public\".\"messages\"\n    union all\n    select\n        'edited-' || id as event_id,\n        'edited' as event_type,\n        message_id,\n        id as edit_id,\n        edited_at as happened_at\n    from \"public\".\"message_edits\"\n    union all\n    select\n        'deleted-' || id as event_id,\n        'deleted' as event_type,\n        id as message_id,\n        null::bigint as edit_id,\n        deleted_at as happened_at\n    from \"public\".\"messages\"\n)\n\nselect\n    events.event_id,\n    events.event_type,\n    channels.environment_id,\n    messages.channel_id,\n    events.message_id,\n    messages.author_id,\n    case\n        when events.event_type != 'deleted' then length(coalesce(next_edit.prior_body, messages.body))\n    end as text_length,\n    events.happened_at,\n    messages.updated_at as changed_at,\n    events.edit_id\nfrom events\ninner join \"public\".\"messages\" as messages on events.message_id = messages.id\ninner join \"public\".\"channels\" as channels on messages.channel_id = channels.id\n-- An edit row holds the text from before the edit. So what an event produced is found in the\n-- next edit, or else in the message itself, which has no text once it is deleted.\nleft join lateral (\n    select edits.prior_body\n    from \"public\".\"message_edits\" as edits\n    where\n        edits.message_id = events.message_id\n        and (events.edit_id is null or (edits.edited_at, edits.id) > (events.happened_at, events.edit_id))\n    order by edits.edited_at, edits.id\n    limit 1\n) as next_edit on true\n-- Inside the union, this would keep Postgres from joining that branch by its index.\nwhere events.happened_at is not null\n)","extract":"message_events","follows":[{"relation":"public.messages","key":["id"],"columns":["message_id"]},{"relation":"public.message_edits","key":["id"],"columns":["edit_id"],"parent":["message_id"]},{"relation":"public.channels","key":["id"],"columns":["channel_id"]}],"capture":"cdc","columns":[{"name":"event_id","source_type":"text","kind":"text","comment":"The event. There is one row for each."},{"name":"event_type","source_type":"text","kind":"text","nullable":true,"comment":"created, edited or deleted."},{"name":"environment_id","source_type":"integer","kind":"int32","nullable":true,"comment":"The environment that is billed for it."},{"name":"channel_id","source_type":"integer","kind":"int32","nullable":true,"comment":"The message's channel."},{"name":"message_id","source_type":"bigint","kind":"int64","comment":"The message."},{"name":"author_id","source_type":"bigint","kind":"int64","nullable":true,"comment":"The message's author. NULL for a message from the system."},{"name":"text_length","source_type":"integer","kind":"int32","nullable":true,"comment":"The characters of text that the event produced. NULL where that text is gone."},{"name":"happened_at","source_type":"timestamp with time zone","kind":"timestamptz","nullable":true,"comment":"When it happened."},{"name":"changed_at","source_type":"timestamp with time zone","kind":"timestamptz","nullable":true,"comment":"When the message last changed. An edit or a deletion changes its earlier events too."},{"name":"edit_id","source_type":"bigint","kind":"int64","nullable":true,"comment":"The edit. NULL for the other events."}],"key":["message_id","event_id"],"time":"happened_at","tenant":"environment_id","order_by":["environment_id","happened_at","message_id","event_id"],"partition_by":"month","retention_days":90,"lookups":["edit_id","channel_id"],"rollups":{"chat_usage_daily":{"grain":"day","where":"event_type = 'created'","metrics":{"messages":"count","active_users":"count_distinct(author_id)"}}},"has_sealed":true,"comment":"Each creation, edit and deletion of a message, rebuilt from the messages and their edits.","declared":"4fe0625c237301ba"}}

-- stage: {"table":"accounts","end":"81eb36362072","creates":true,"builds":["#12","#13"],"layout":{"name":"accounts","source":"app","relation":"public.accounts","capture":"cdc","columns":[{"name":"id","source_type":"integer","kind":"int32","comment":"The account.","number":1},{"name":"name","source_type":"text","kind":"text","nullable":true,"comment":"What it is called.","number":2,"droppable":true},{"name":"country","source_type":"text","kind":"text","nullable":true,"few_values":true,"comment":"Where it is billed.","number":3,"droppable":true},{"name":"email","source_type":"text","kind":"text","nullable":true,"comment":"Where its invoices go.","number":4,"mask":"hash"},{"name":"phone","source_type":"text","kind":"text","nullable":true,"comment":"Its telephone number.","number":5,"mask":"drop"}],"inputs":[{"name":"email","source_type":"text","kind":"text","nullable":true,"comment":"Where its invoices go.","number":4,"droppable":true}],"key":["id"],"key_enforced":true,"childless":true,"tenant":"id","order_by":["id"],"comment":"The customers of a metered API.","declared":"011f98aab9cba7cd"}}

-- stage: {"table":"subscriptions","end":"f3ce21f1f051","creates":true,"builds":["#14","#15","#16","#17","#18","#19"],"layout":{"name":"subscriptions","source":"app","relation":"public.subscriptions","capture":"cdc","columns":[{"name":"id","source_type":"integer","kind":"int32","comment":"The subscription.","number":1},{"name":"account_id","source_type":"integer","kind":"int32","comment":"Who pays.","number":2},{"name":"plan","source_type":"text","kind":"text","few_values":true,"comment":"starter or pro.","number":3},{"name":"status","source_type":"text","kind":"text","few_values":true,"comment":"active or cancelled.","number":4},{"name":"mrr","source_type":"numeric(8,2)","kind":"decimal","precision":8,"scale":2,"comment":"Its monthly recurring revenue, in dollars.","number":5}],"key":["id"],"key_enforced":true,"childless":true,"tenant":"account_id","order_by":["account_id","id"],"history":["plan","status","mrr"],"comment":"What each account pays by the month.","declared":"db8c25147adf48f2"}}

-- stage: {"table":"api_calls","end":"549ca9432389","creates":true,"builds":["#20","#21","#22","#23","#24","#25","#26","#27","#28","#29","#30","#31","#32","#33","#34","#35","#36"],"layout":{"name":"api_calls","source":"app","relation":"public.api_calls","capture":"cdc","columns":[{"name":"id","source_type":"bigint","kind":"int64","comment":"The call.","number":1},{"name":"account_id","source_type":"integer","kind":"int32","comment":"Who is billed for it.","number":2},{"name":"user_id","source_type":"integer","kind":"int32","comment":"Who made it.","number":3},{"name":"status_code","source_type":"smallint","kind":"int16","comment":"Its HTTP status.","number":4},{"name":"ms","source_type":"integer","kind":"int32","comment":"How long it took, in milliseconds.","number":5},{"name":"tags","source_type":"text[]","kind":"text","array":true,"comment":"Labels that the customer chose.","number":6},{"name":"called_at","source_type":"timestamp with time zone","kind":"timestamptz","comment":"When it was made.","number":8},{"name":"model","source_type":"text","kind":"text","nullable":true,"computed":{"sql":"properties->>'model'","reads":["properties"]}},{"name":"tokens","source_type":"integer","kind":"int32","nullable":true,"computed":{"sql":"(properties->>'tokens')::int","reads":["properties"]}},{"name":"failed","source_type":"boolean","kind":"bool","nullable":true,"computed":{"sql":"status_code >= 500","reads":["status_code"]}}],"inputs":[{"name":"properties","source_type":"jsonb","kind":"text","nullable":true,"number":7},{"name":"voided_at","source_type":"timestamp with time zone","kind":"timestamptz","nullable":true,"number":9}],"where":{"sql":"voided_at IS NULL","reads":["voided_at"]},"key":["id"],"key_enforced":true,"childless":true,"time":"called_at","time_indexed":true,"tenant":"account_id","order_by":["account_id","called_at","id"],"links":{"account":{"table":"accounts","by":["account_id"]}},"metrics":{"error_rate":"count(where failed) / count"},"rollups":{"api_calls_daily":{"grain":"day","timezone":"Asia/Kolkata","by":["model"],"metrics":{"calls":"count","errors":"error_rate","slowest_ms":"max(ms)","p95_ms":"p95(ms)"},"digits":{"ms":2}},"api_calls_by_tag":{"grain":"week","by":["each(tags)"],"metrics":{"tokens":"sum(tokens)"}},"api_bill":{"grain":"month","metrics":{"calls":"count","tokens":"sum(tokens)","seats":"count_distinct(user_id)"},"closes":true}},"comment":"Metered calls. Some are reported days late, and support voids a few.","declared":"c4e8a22a63a52328"}}
