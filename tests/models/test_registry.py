"""The family in docs/models.md, registered from outside the package."""

import re
from pathlib import Path

import pytest

from jaxllm import ModelRegistry
from jaxllm.models import registry
from tests import support
from tests.support import assert_greedy, greedy, random_prompts, run, tiny_llm


def test_the_manuals_family_matches_transformers(tmp_path, monkeypatch):
    monkeypatch.setattr(registry, "_FAMILIES", dict(registry._FAMILIES))
    monkeypatch.setitem(support.TINY, "olmo2", ("olmo2", support.TINY["qwen2"][1]))
    model = support.random_checkpoint("olmo2", tmp_path, tie_word_embeddings=False)
    with pytest.raises(ValueError, match=r"Olmo2ForCausalLM.*ModelRegistry"):
        tiny_llm(tmp_path)
    page = Path(__file__).parents[2].joinpath("docs/models.md").read_text()
    exec(re.search(r"```python\n(.*?)```", page, re.S)[1], {"__name__": "example"})
    assert "Olmo2ForCausalLM" in ModelRegistry.get_supported_archs()
    assert_greedy(model, run(tiny_llm(tmp_path), random_prompts([40, 3]), greedy(9)), 9)


@pytest.mark.parametrize("family", ["my.module:Class", int, registry.Model])
def test_what_is_no_family_is_refused(family):
    with pytest.raises(ValueError, match="model_cls must"):
        ModelRegistry.register_model("MyForCausalLM", family)
