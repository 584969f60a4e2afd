CREATE TABLE accounts (
    id integer PRIMARY KEY,
    name text NOT NULL,
    country text NOT NULL,
    email text NOT NULL,
    phone text
);
COMMENT ON TABLE accounts IS 'The customers of a metered API.';
COMMENT ON COLUMN accounts.id IS 'The account.';
COMMENT ON COLUMN accounts.name IS 'What it is called.';
COMMENT ON COLUMN accounts.country IS 'Where it is billed.';
COMMENT ON COLUMN accounts.email IS 'Where its invoices go.';
COMMENT ON COLUMN accounts.phone IS 'Its telephone number.';

CREATE TABLE subscriptions (
    id integer PRIMARY KEY,
    account_id integer NOT NULL REFERENCES accounts,
    plan text NOT NULL,
    status text NOT NULL,
    mrr numeric(8, 2) NOT NULL
);
COMMENT ON TABLE subscriptions IS 'What each account pays by the month.';
COMMENT ON COLUMN subscriptions.id IS 'The subscription.';
COMMENT ON COLUMN subscriptions.account_id IS 'Who pays.';
COMMENT ON COLUMN subscriptions.plan IS 'starter or pro.';
COMMENT ON COLUMN subscriptions.status IS 'active or cancelled.';
COMMENT ON COLUMN subscriptions.mrr IS 'Its monthly recurring revenue, in dollars.';

CREATE TABLE api_calls (
    id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    account_id integer NOT NULL REFERENCES accounts,
    user_id integer NOT NULL,
    status_code smallint NOT NULL,
    ms integer NOT NULL,
    tags text[] NOT NULL DEFAULT '{}',
    properties jsonb NOT NULL,
    called_at timestamptz NOT NULL DEFAULT now(),
    voided_at timestamptz
);
COMMENT ON TABLE api_calls IS 'Metered calls. Some are reported days late, and support voids a few.';
COMMENT ON COLUMN api_calls.id IS 'The call.';
COMMENT ON COLUMN api_calls.account_id IS 'Who is billed for it.';
COMMENT ON COLUMN api_calls.user_id IS 'Who made it.';
COMMENT ON COLUMN api_calls.status_code IS 'Its HTTP status.';
COMMENT ON COLUMN api_calls.ms IS 'How long it took, in milliseconds.';
COMMENT ON COLUMN api_calls.tags IS 'Labels that the customer chose.';
COMMENT ON COLUMN api_calls.called_at IS 'When it was made.';

INSERT INTO accounts
SELECT n, 'Account ' || n, (ARRAY['US', 'IN', 'DE'])[1 + n % 3], 'billing' || n || '@example.com', '+1 202 555 01' || 10 + n
FROM generate_series(1, 30) AS n;

INSERT INTO subscriptions
SELECT n, n, CASE WHEN n < 9 THEN 'pro' ELSE 'starter' END, 'active', CASE WHEN n < 9 THEN 499 ELSE 49 END
FROM generate_series(1, 30) AS n;

-- From the start of the month before last.
INSERT INTO api_calls (account_id, user_id, status_code, ms, tags, properties, called_at, voided_at)
SELECT
    account, account * 100 + floor(20 * random()), CASE WHEN random() < 0.03 THEN 500 ELSE 200 END,
    80 + 9000 * power(random(), 5), (ARRAY['search', 'support', 'batch'])[1 + n % 3 : 2],
    jsonb_build_object('model', CASE WHEN n % 4 = 0 THEN 'large' ELSE 'small' END, 'tokens', floor(4000 * random())),
    at, CASE WHEN n % 200 = 0 THEN at END
FROM (
    SELECT n, 1 + floor(30 * power(random(), 2))::int AS account, began + (now() - began) * (n / 60001.0) AS at
    FROM generate_series(1, 60000) AS n, date_trunc('month', now() - interval '2 months', 'UTC') AS began
) AS drawn;

CREATE INDEX ON api_calls (called_at);
ANALYZE accounts, subscriptions, api_calls;
