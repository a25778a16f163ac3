"""All that surrounds a run: its options, data, machine, log and launcher. Importing this does not import torch."""

# A checkpoint goes on under other code only if this has changed, so raise it with any change to what a script holds.
RELEASE = "0.4.0"
