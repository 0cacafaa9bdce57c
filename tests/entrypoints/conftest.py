"""These tests use the same shared engines as those of the engine itself."""

from tests.engine.conftest import _tiny, llm, tiny

__all__ = ["_tiny", "llm", "tiny"]
