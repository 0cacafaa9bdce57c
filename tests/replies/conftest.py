import pytest

from tests.replies.support import build
from tests.support import assert_idle


@pytest.fixture(scope="session")
def _engines():
    return {}


@pytest.fixture
def family(_engines, tmp_path_factory):
    """Builds a family's engine, once for each set of options."""
    used = []

    def get(name, **options):
        if (key := (name, repr(options))) not in _engines:
            _engines[key] = build(name, tmp_path_factory.mktemp("family"), **options)
        used.append(_engines[key])
        return used[-1]

    yield get
    for llm in used:
        assert_idle(llm)
