CREATE MATERIALIZED VIEW IF NOT EXISTS ${database}.`_tu_keys_video_views_feed`
TO ${database}.`_tu_keys_video_views` AS
SELECT
    `id`,
    `customer_id`,
    `started_at`,
    sum(_sign) AS _tu_rows
FROM ${database}.`video_views_raw`
GROUP BY `id`, `customer_id`, `started_at`
HAVING _tu_rows != 0
