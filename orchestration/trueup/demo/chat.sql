CREATE TABLE environments (id integer PRIMARY KEY, name text NOT NULL);
CREATE TABLE channels (id integer PRIMARY KEY, environment_id integer NOT NULL REFERENCES environments, name text NOT NULL);
CREATE TABLE messages (
    id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    channel_id integer NOT NULL,
    author_id bigint,
    body text,
    created_at timestamptz NOT NULL DEFAULT now(),
    updated_at timestamptz NOT NULL DEFAULT now(),
    deleted_at timestamptz
);
CREATE TABLE message_edits (
    id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    message_id bigint NOT NULL,
    prior_body text NOT NULL,
    edited_at timestamptz NOT NULL DEFAULT now()
);
CREATE TABLE delivery_receipts (
    id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    message_id bigint NOT NULL,
    delivered_at timestamptz NOT NULL DEFAULT now()
);
COMMENT ON COLUMN messages.id IS 'The message.';
COMMENT ON COLUMN delivery_receipts.delivered_at IS 'When a device first acknowledged it.';

INSERT INTO environments SELECT n, 'environment-' || n FROM generate_series(1, 12) AS n;
INSERT INTO channels SELECT n, 1 + n % 31 % 12, 'channel-' || n FROM generate_series(1, 300) AS n;

INSERT INTO messages (channel_id, author_id, body, created_at, updated_at, deleted_at)
SELECT
    1 + floor(300 * power(random(), 2)), CASE WHEN n % 40 > 0 THEN floor(6000 * power(random(), 2)) END,
    CASE WHEN n % 33 > 0 THEN repeat('word ', 1 + floor(random() * 12)::int) END,
    at, at + interval '5 minutes', CASE WHEN n % 33 = 0 THEN at + interval '5 minutes' END
FROM generate_series(1, 280000) AS n,
    LATERAL (SELECT now() - interval '10 minutes' - interval '120 days' * (1 - n / 280000.0) AS at) AS drawn;

INSERT INTO message_edits (message_id, prior_body, edited_at)
SELECT id, repeat('draft ', 1 + floor(random() * 9)::int), created_at + edit * interval '1 minute'
FROM messages, generate_series(1, 1 + id % 3) AS edit
WHERE id % 14 = 0;

INSERT INTO delivery_receipts (message_id, delivered_at)
SELECT id, created_at + interval '40 milliseconds' + interval '8 seconds' * power(random(), 6)
FROM messages WHERE id % 25 > 0 ORDER BY id;

CREATE INDEX ON messages (channel_id);
CREATE INDEX ON message_edits (message_id);
ANALYZE channels, messages, message_edits, delivery_receipts;
