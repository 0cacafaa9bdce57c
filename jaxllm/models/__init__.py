"""Model families as Flax NNX modules, and how their checkpoints are read."""
