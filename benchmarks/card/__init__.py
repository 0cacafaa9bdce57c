"""Everything worth measuring on a card. Run it as `python -m benchmarks.card`."""
