"""DeepSeek's router and the families on it, beyond what `test_families.py` covers."""

import json

import jax
import numpy as np
import pytest
from safetensors.numpy import save_file

from tests.lora.support import assert_scores
from tests.support import greedy, random_checkpoint, random_prompts, run, tiny_llm

[PROMPT] = random_prompts([40])


@pytest.mark.slow
def test_glm_loads_as_it_is_published_and_leaves_out_only_its_draft_layer(tmp_path, caplog):
    plain = {"n_group": 1, "topk_group": 1, "use_qk_norm": False, "norm_topk_prob": False}
    model = random_checkpoint("glm4_moe", tmp_path, **plain)
    fields = json.loads((path := tmp_path / "config.json").read_text())
    for name in "rope_parameters", "num_mtp_layers":
        fields.pop(name, None)
    fields |= {"rope_theta": 10000, "rope_scaling": None, "partial_rotary_factor": 0.5}
    path.write_text(json.dumps(fields | {"num_nextn_predict_layers": 1}))
    spare = "3.eh_proj.weight", "3.mlp.experts.0.up_proj.weight"
    tensors = {f"model.layers.{name}": np.zeros(1, "f4") for name in spare}
    save_file(tensors, tmp_path / "mtp.safetensors")
    index = json.loads((path := tmp_path / "model.safetensors.index.json").read_text())
    index["weight_map"] |= dict.fromkeys(tensors, "mtp.safetensors")
    path.write_text(json.dumps(index))
    assert_scores(model, run(tiny_llm(tmp_path), PROMPT, greedy(2, logprobs=5))[0])
    assert not [each for each in caplog.records if each.name.startswith("jaxllm")]
    tiny_llm(tmp_path, hf_overrides={"num_nextn_predict_layers": 0})
    assert "model.layers.3.eh_proj.weight" in caplog.messages[-1]


@pytest.mark.slow
def test_weight_decay_and_sleep_leave_the_routers_bias_alone(checkpoint, tmp_path):
    from transformers import AutoModelForCausalLM

    folder, model = checkpoint("glm4_moe")
    with tiny_llm(folder) as llm:
        decayed = jax.tree.map(lambda weight: weight / 2, llm.model)
        llm.sleep(level=2)
        llm.wake_up()
        llm.update_weights(decayed)
        llm.export(tmp_path)
    ours, theirs = (
        each.model.layers[2].mlp.gate
        for each in (AutoModelForCausalLM.from_pretrained(tmp_path), model)
    )
    assert ours.weight.equal(theirs.weight / 2) and theirs.e_score_correction_bias.all()
    assert ours.e_score_correction_bias.equal(theirs.e_score_correction_bias)


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("glm4_moe", {"scoring_func": "softmax"}),
        ("glm4_moe", {"topk_method": "greedy"}),
        ("glm4_moe", {"moe_layer_freq": 2}),
        ("glm4_moe", {"mlp_bias": True}),
        ("glm4_moe", {"n_group": 5}),
        ("glm4_moe", {"topk_group": 1, "num_experts_per_tok": 4}),
        ("olmoe", {"sliding_window": 8}),
    ],
)
def test_a_field_that_cannot_be_followed_is_named(checkpoint, name, changes):
    with pytest.raises(ValueError, match=next(iter(changes))):
        tiny_llm(checkpoint(name)[0], hf_overrides=changes)
