"""OpenSearch's search API, translated into questions. What is not translated is refused by name."""
