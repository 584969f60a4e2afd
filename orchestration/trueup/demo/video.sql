CREATE TABLE video_views (
    id uuid PRIMARY KEY DEFAULT gen_random_uuid(),
    customer_id integer NOT NULL,
    viewer_id bigint NOT NULL,
    state text NOT NULL,
    operating_system text NOT NULL,
    country text NOT NULL,
    started_at timestamptz NOT NULL DEFAULT now(),
    startup_ms integer,
    rebuffer_ms integer NOT NULL DEFAULT 0,
    watch_ms bigint NOT NULL DEFAULT 0
);
COMMENT ON TABLE video_views IS 'One viewer watching one video. A paused view is updated when it resumes.';
COMMENT ON COLUMN video_views.id IS 'The view.';
COMMENT ON COLUMN video_views.customer_id IS 'The customer whose video it is.';
COMMENT ON COLUMN video_views.viewer_id IS 'Who watched.';
COMMENT ON COLUMN video_views.state IS 'playing, paused or ended.';
COMMENT ON COLUMN video_views.operating_system IS 'The viewer''s operating system.';
COMMENT ON COLUMN video_views.country IS 'The viewer''s country, as an ISO code.';
COMMENT ON COLUMN video_views.started_at IS 'When the viewer pressed play.';
COMMENT ON COLUMN video_views.startup_ms IS 'Milliseconds to the first frame. NULL if it never came.';
COMMENT ON COLUMN video_views.rebuffer_ms IS 'Milliseconds spent stalled.';
COMMENT ON COLUMN video_views.watch_ms IS 'Milliseconds watched.';

-- 96 more dimensions and 96 more metrics. Their defaults draw the values, for history and traffic alike.
DO $$
DECLARE
    subject text;
    aspect text;
BEGIN
    FOREACH subject IN ARRAY '{player,device,browser,network,cdn,origin,stream,audio,caption,ad,drm,page}'::text[] LOOP
        FOREACH aspect IN ARRAY '{name,vendor,version,kind,region,tier,language,mode}'::text[] LOOP
            EXECUTE format(
                'ALTER TABLE video_views ADD %1$I text DEFAULT %2$L || floor(random() * random() * 9)::int;'
                'COMMENT ON COLUMN video_views.%1$I IS %3$L',
                subject || '_' || aspect, aspect || '-', format('Dimension: the %s of the %s.', aspect, subject)
            );
        END LOOP;
        FOREACH aspect IN ARRAY '{requests,errors,retries,switches,bytes,setup_ms,wait_ms,peak_ms}'::text[] LOOP
            EXECUTE format(
                'ALTER TABLE video_views ADD %1$I integer DEFAULT 200 * random() * random();'
                'COMMENT ON COLUMN video_views.%1$I IS %2$L',
                subject || '_' || aspect, format('Metric: %s of the %s during the view.', aspect, subject)
            );
        END LOOP;
    END LOOP;
END
$$;

INSERT INTO video_views (
    customer_id, viewer_id, state, operating_system, country, started_at, startup_ms, rebuffer_ms, watch_ms
)
SELECT
    1 + floor(12 * power(random(), 2)), floor(random() * 9000), CASE WHEN n % 20 = 0 THEN 'paused' ELSE 'ended' END,
    (ARRAY['Android', 'iOS', 'Windows', 'macOS', 'Linux'])[1 + floor(5 * power(random(), 1.6))],
    (ARRAY['US', 'IN', 'BR', 'DE', 'JP', 'NG'])[1 + floor(6 * power(random(), 1.5))],
    now() - interval '100 days' * (1 - n / 40000.0),
    CASE WHEN n % 50 > 0 THEN 250 + 5000 * power(random(), 4) END, 9000 * power(random(), 8), 1800000 * random()
FROM generate_series(1, 40000) AS n;

CREATE INDEX ON video_views (started_at);
CREATE INDEX ON video_views (state, started_at) WHERE state <> 'ended';
ANALYZE video_views;
