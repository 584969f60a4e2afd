CREATE MATERIALIZED VIEW IF NOT EXISTS ${database}.`_tu_lookup_video_views_110a52_feed`
TO ${database}.`_tu_lookup_video_views_110a52` AS
SELECT
    `viewer_id`,
    `customer_id`,
    `started_at`,
    `id`,
    sum(_sign) AS _tu_rows
FROM ${database}.`video_views_raw`
GROUP BY `viewer_id`, `customer_id`, `started_at`, `id`
HAVING _tu_rows != 0
