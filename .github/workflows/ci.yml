name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  embedded:
    runs-on: ubuntu-24.04
    timeout-minutes: 40
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with: {python-version: "3.11"}
      - run: .ci/run

  compose:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with: {python-version: "3.12"}
      - name: Make passwords
        run: |
          password=$(openssl rand -hex 16)
          echo "::add-mask::$password"
          printf 'POSTGRES_PASSWORD=%s\nCLICKHOUSE_PASSWORD=%s\n' "$password" "$password" > .env
          echo "TRUEUP_TEST_CLICKHOUSE_URL=http://trueup:$password@127.0.0.1:8123" >> "$GITHUB_ENV"
      - name: Start the stack and prove the demo
        run: |
          docker compose up --build --wait --wait-timeout 900
          docker compose exec -T dagster-daemon trueup verify
          docker compose stop traffic dagster-daemon dagster-webserver dbt-docs metrics
      - run: make test ARGS=-q
      - if: failure()
        run: docker compose logs --tail 200
