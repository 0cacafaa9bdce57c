"""Lists an engine's programs, compiles them ahead, and keeps them between runs."""
