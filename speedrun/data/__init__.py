"""Shards of tokens: their format, fetching FineWeb, and tokenizing text. Nothing here imports torch."""
