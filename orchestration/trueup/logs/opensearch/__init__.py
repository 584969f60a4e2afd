"""OpenSearch's API, translated into questions and writes. What is not translated is refused by name."""
