"""The parts of `gpu-report`. Each yields lines as it goes, and ends with an AssertionError if a check fails."""
