import pytest

from jaxllm import LLM
from tests.support import assert_idle


@pytest.fixture(scope="session")
def _tiny(dummy_folder):
    sizes = {"max_num_seqs": 8, "max_num_batched_tokens": 32, "max_model_len": 256}
    return LLM(
        dummy_folder, dtype="float32", load_format="dummy", skip_tokenizer_init=True, **sizes
    )


def _lend(llm):
    yield llm
    try:
        assert_idle(llm)
    finally:  # So that one failure does not fail the tests after it.
        llm.llm_engine.abort_request(llm._core.active_ids())


@pytest.fixture
def tiny(_tiny):
    """A shared engine like `dummy()`, with 512 token ids. The test must leave it idle."""
    yield from _lend(_tiny)


@pytest.fixture
def llm(gpt2):
    """The shared GPT-2. The test must leave it idle."""
    yield from _lend(gpt2)
