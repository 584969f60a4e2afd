"""Proving that source, raw tables and rollups agree, and mending what does not."""
