"""ClickHouse: the client, the ledger and the one operation."""
