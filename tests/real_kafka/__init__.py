"""Tests on a real Kafka broker, Kafka Connect and Debezium. `make test-kafka` runs them."""
