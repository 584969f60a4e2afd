"""Airbyte: running a connection's sync, and reading what its ClickHouse destination landed."""
