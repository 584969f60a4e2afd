"""Two append-only inputs, paired by key, with the half that waits kept in Postgres."""
