"""Postgres tables and their rollups, live in ClickHouse, with proof that they agree."""
