"""Processes on this machine: the embedded ClickHouse engine and a local Postgres."""
