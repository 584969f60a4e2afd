"""The demo's data generator. Everything else about the demo is an ordinary workspace."""
