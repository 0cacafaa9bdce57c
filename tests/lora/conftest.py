import pytest

from tests.support import assert_idle, tiny_llm


@pytest.fixture(scope="session")
def _adapted(checkpoint):
    folder, model = checkpoint("qwen2")
    options = {"max_loras": 2, "max_cpu_loras": 3, "num_gpu_blocks_override": 14}
    return tiny_llm(folder, enable_lora=True, max_logprobs=-1, **options), model


@pytest.fixture
def adapted(_adapted):
    """A shared engine with two slots and no adapter, and its base model in transformers."""
    yield _adapted
    llm = _adapted[0]
    assert_idle(llm)
    for number in range(20):
        llm.llm_engine.remove_lora(number)
