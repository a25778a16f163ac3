"""Read logs and judge them. Nothing here imports torch, and nothing in a log is ever run."""
