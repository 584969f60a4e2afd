# Optional: the demo's two databases as servers. docs/operations.md says how to point the demo at them.
services:
  postgres:
    image: postgres:18
    command: [postgres, -c, wal_level=logical, -c, max_slot_wal_keep_size=20GB]
    environment:
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?set it in .env}
    ports: ["127.0.0.1:5432:5432"]
    volumes: ["postgres:/var/lib/postgresql"]
    healthcheck:
      test: [CMD-SHELL, 'PGPASSWORD="$$POSTGRES_PASSWORD" psql -h postgres -U postgres -c "SELECT 1"']
      interval: 5s
      retries: 20

  clickhouse:
    image: clickhouse/clickhouse-server:26.11
    environment:
      CLICKHOUSE_USER: trueup
      CLICKHOUSE_PASSWORD: ${CLICKHOUSE_PASSWORD:?set it in .env}
    ports: ["127.0.0.1:8123:8123"]
    volumes: ["clickhouse:/var/lib/clickhouse"]
    ulimits:
      nofile: 262144
    healthcheck:
      test: [CMD-SHELL, 'clickhouse-client --user trueup --password "$$CLICKHOUSE_PASSWORD" --query "SELECT 1"']
      interval: 5s
      retries: 20

volumes:
  postgres:
  clickhouse:
