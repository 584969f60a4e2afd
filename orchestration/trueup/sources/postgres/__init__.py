"""Postgres as a source: its catalog, COPY and the logical replication stream."""
