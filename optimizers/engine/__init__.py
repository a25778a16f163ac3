"""The sharded engine: who works on what, and how gradients and weights travel. It holds no mathematics."""
