"""Keeping tables true: first loads, the stream, differences and retention."""
