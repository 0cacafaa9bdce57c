import pytest

from tests import support
from tests.images.support import Family


@pytest.fixture(scope="session")
def family(tmp_path_factory):
    """Maps a name in `FAMILIES` to its checkpoint, which tests must leave as it is."""
    made = {}

    def get(name):
        if name not in made:
            made[name] = Family.save(name, tmp_path_factory.mktemp(name))
        return made[name]

    return get


@pytest.fixture(scope="session")
def _shared(family):
    own = family("qwen3_vl")
    return own, own.llm(enable_mm_embeds=True, num_gpu_blocks_override=16)


@pytest.fixture
def qwen(_shared):
    """Qwen3-VL, which has the most parts, and a shared engine for it with nothing cached."""
    _shared[1].reset_prefix_cache()
    _shared[1]._core.model_runner.images.release()
    yield _shared
    support.assert_idle(_shared[1])
