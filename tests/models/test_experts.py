"""What is particular to models with experts. `test_families.py` has the rest."""

import pytest
from safetensors.numpy import load_file

from tests import support
from tests.lora.support import assert_scores
from tests.support import NATIVE, greedy, random_prompts, run, tiny_llm

[PROMPT] = random_prompts([40])


def scored(llm):
    return run(llm, PROMPT, greedy(3, logprobs=5))[0]


def stored_shapes(folder):
    files = map(load_file, folder.glob("*.safetensors"))
    return {name: tensor.shape for tensors in files for name, tensor in tensors.items()}


@pytest.mark.parametrize("name", ["mixtral", "granitemoe"])
def test_transformers_own_names_load_and_the_published_ones_are_exported(tmp_path, name):
    model = support.random_checkpoint(name, tmp_path / "published")
    model.save_pretrained(tmp_path / "own", save_original_format=False)
    assert stored_shapes(tmp_path / "own") != stored_shapes(tmp_path / "published")
    llm = tiny_llm(tmp_path / "own")
    assert_scores(model, scored(llm))
    llm.export(tmp_path / "exported")
    assert stored_shapes(tmp_path / "exported") == stored_shapes(tmp_path / "published")


@pytest.mark.parametrize("backend", [NATIVE, "xla"])
def test_int8_gives_what_transformers_does_with_the_rounded_weights(checkpoint, tmp_path, backend):
    from transformers import AutoModelForCausalLM

    folder, exact = checkpoint("mixtral")
    llm = tiny_llm(folder, quantization="int8", attention_backend=backend)
    llm.export(tmp_path)
    rounded = AutoModelForCausalLM.from_pretrained(tmp_path, experts_implementation="eager")
    assert_scores(rounded, scored(llm), 5e-3)
    ours, theirs = (each.model.layers[0].mlp for each in (rounded, exact))
    assert ours.gate.weight.equal(theirs.gate.weight)
    assert 0 < (ours.experts.down_proj - theirs.experts.down_proj).abs().max() < 0.005


def test_more_choices_than_experts_are_refused(checkpoint):
    with pytest.raises(ValueError, match="num_experts_per_tok must be from 1 to the 7"):
        tiny_llm(checkpoint("mixtral")[0], hf_overrides={"num_experts_per_tok": 8})
