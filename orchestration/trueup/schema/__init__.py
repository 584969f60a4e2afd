"""Types, table layouts, DDL and migration files. Nothing here opens a connection."""
