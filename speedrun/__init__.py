"""All that surrounds a run: its options, data, machine, log and launcher. Importing this does not import torch."""
