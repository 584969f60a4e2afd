CREATE TABLE webhook_events (
    id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    team_id integer NOT NULL,
    endpoint_id integer NOT NULL,
    event_type text NOT NULL,
    status text NOT NULL DEFAULT 'QUEUED',
    attempts smallint NOT NULL DEFAULT 0,
    response_code smallint,
    latency_ms integer,
    payload jsonb,
    created_at timestamptz NOT NULL DEFAULT now(),
    finished_at timestamptz
);
COMMENT ON TABLE webhook_events IS 'Events that teams send to their customers'' endpoints.';
COMMENT ON COLUMN webhook_events.id IS 'The event.';
COMMENT ON COLUMN webhook_events.team_id IS 'The team that sent it.';
COMMENT ON COLUMN webhook_events.endpoint_id IS 'The endpoint that it goes to.';
COMMENT ON COLUMN webhook_events.event_type IS 'What happened, such as invoice.paid.';
COMMENT ON COLUMN webhook_events.status IS 'QUEUED, then DELIVERED, or FAILED after five attempts.';
COMMENT ON COLUMN webhook_events.attempts IS 'How many deliveries were tried.';
COMMENT ON COLUMN webhook_events.response_code IS 'The HTTP status of the last attempt.';
COMMENT ON COLUMN webhook_events.latency_ms IS 'How long the last attempt took, in milliseconds.';
COMMENT ON COLUMN webhook_events.created_at IS 'When it was queued.';
COMMENT ON COLUMN webhook_events.finished_at IS 'When it was delivered or given up.';

INSERT INTO webhook_events (
    team_id, endpoint_id, event_type, status, attempts, response_code, latency_ms, payload, created_at, finished_at
)
SELECT
    team, team * 10 + n % 4, (ARRAY['invoice.paid', 'user.created', 'order.shipped', 'order.refunded'])[1 + n % 7 % 4],
    CASE WHEN tries > 5 THEN 'FAILED' ELSE 'DELIVERED' END, least(tries, 5), CASE WHEN tries > 5 THEN 503 ELSE 200 END,
    20 + 2000 * power(random(), 6), jsonb_build_object('object', n), at, at + tries * interval '2 seconds'
FROM (
    SELECT n, 1 + floor(40 * power(random(), 3))::int AS team, 1 + floor(7 * power(random(), 12))::int AS tries,
        -- Traffic grows, so recent days are the fullest.
        now() - interval '1 minute' - interval '120 days' * (1 - power(n / 650000.0, 0.7)) AS at
    FROM generate_series(1, 650000) AS n
) AS drawn;

CREATE INDEX ON webhook_events (created_at);
CREATE INDEX ON webhook_events (id) WHERE status = 'QUEUED';
ANALYZE webhook_events;
