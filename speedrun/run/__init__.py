"""One run: its configuration, the launcher, the worker, checkpoints, tracking and the doctor."""
