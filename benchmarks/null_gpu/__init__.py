"""A null H100: a real CUDA build of torch over calls that compute nothing. See docs/dry-run.md."""
