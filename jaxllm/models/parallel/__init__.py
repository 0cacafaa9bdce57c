"""Says how tensor parallelism divides a weight, and where its parts lie."""
