import pytest

from jaxllm import ModelRegistry
from jaxllm.models import registry
from tests import support
from tests.support import assert_greedy, greedy, random_prompts, run, tiny_llm


def assert_adds_olmo2(code, folder):
    """The code registers a family that matches transformers. The registry is then restored."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(registry, "_FAMILIES", dict(registry._FAMILIES))
        del registry._FAMILIES["Olmo2ForCausalLM"]
        model = support.random_checkpoint("olmo2", folder, tie_word_embeddings=False)
        with pytest.raises(
            ValueError, match=r"Olmo2ForCausalLM.*Olmo3ForCausalLM.*Adding a family"
        ):
            tiny_llm(folder)
        exec(code, {"__name__": "example"})
        assert "Olmo2ForCausalLM" in ModelRegistry.get_supported_archs()
        assert_greedy(model, run(tiny_llm(folder), random_prompts([40, 3]), greedy(9)), 9)
