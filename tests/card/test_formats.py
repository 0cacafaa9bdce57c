"""Every weight format and the 8-bit KV cache on a card, against transformers on the same values."""

import jax
import numpy as np
import pytest

from tests.card.support import BACKEND, PROMPTS, assert_generates, assert_logprobs, card_llm
from tests.engine.test_kv_cache_dtype import TYPES, rounding
from tests.quantisation.support import (
    FORMATS,
    LINEAR,
    quantised_pair,
    rounded_to_float8,
    scores,
    unpacked_model,
    write_folder,
)
from tests.support import greedy, on_any_card, random_prompts, reference_logprobs, run, this_card

pytestmark = pytest.mark.gpu

# These have each code that the kernel decodes. The others are repacked into the same.
ON_EVERY_CARD = "awq", "gptq-v2-8-bits", "fp8-channel", "nf4", "nvfp4"
FLOAT8_INPUTS = {"fp8-tensor": None, "fp8-dynamic": None, "fp8-block-128": 128}  # With the group.
_OTHERS = [name for name in FORMATS if name not in ("mxfp4", *FLOAT8_INPUTS)]


@pytest.mark.parametrize("format", [n if n in ON_EVERY_CARD else on_any_card(n) for n in _OTHERS])
def test_quantised_checkpoints(family, format, tmp_path):
    folder, model = quantised_pair(family("llama3")[0], tmp_path, format, f"{LINEAR}|lm_head")
    assert_generates(card_llm(folder), model, 0.1)


@pytest.mark.parametrize(("format", "group"), FLOAT8_INPUTS.items())
def test_fp8_activations_are_rounded_from_sm_89(family, format, group, tmp_path):
    """The first product shows it best. Later, a last bit can tip an input to the next number."""
    folder, model = quantised_pair(family("llama3")[0], tmp_path, format, r"layers\.0.*[qkv]_proj")
    found, unrounded = scores(card_llm(folder), PROMPTS[1]), prompt_scores(model)

    def round_inputs(_, inputs):
        x = inputs[0].half().numpy()
        return inputs[0].new_tensor(rounded_to_float8(x, group or x.shape[-1]))

    for name in "qkv":
        getattr(model.model.layers[0].self_attn, f"{name}_proj").register_forward_pre_hook(
            round_inputs
        )
    errors = [abs(found - each).mean() for each in (prompt_scores(model), unrounded)]
    rounds = this_card().capability >= 89 and BACKEND == "mosaic"
    right, wrong = errors if rounds else errors[::-1]
    assert right < wrong / 4


def prompt_scores(model):
    prompt = PROMPTS[1]
    return reference_logprobs(model, prompt)[np.arange(len(prompt) - 1), prompt[1:]]


@pytest.mark.any_card
def test_a_long_prompt_is_multiplied_by_weights_that_were_decoded_once(family, tmp_path):
    folder, model = quantised_pair(family("llama3")[0], tmp_path, "awq")
    llm = card_llm(folder, max_num_batched_tokens=512)
    outputs = run(llm, random_prompts([125] * 4), greedy(1, logprobs=5))
    assert_logprobs(model, outputs, 0.1)


@pytest.mark.parametrize(
    ("name", "format", "pattern"),
    [
        ("gpt_oss", "mxfp4", r"experts\.\w+_proj$"),
        on_any_card("qwen3_moe", "gptq-desc-act", LINEAR),
        on_any_card("qwen3_moe", "nvfp4", LINEAR),
        on_any_card("mixtral", "nf4", LINEAR),
        on_any_card("gemma4-moe", "fp8-channel", LINEAR),
    ],
)
def test_quantised_experts(family, name, format, pattern, tmp_path):
    folder, model = quantised_pair(family(name)[0], tmp_path, format, pattern)
    assert_generates(card_llm(folder), model, 0.1)


@pytest.mark.any_card
@pytest.mark.parametrize("quantization", ["int8", "int4", "fp8", "bitsandbytes"])
def test_rounding_while_loading_gives_the_cpus_weights_and_their_logprobs(
    family, quantization, tmp_path
):
    source = family("llama3")[0]
    llm = card_llm(source, quantization=quantization)
    with jax.default_device(jax.devices("cpu")[0]):
        on_cpu = card_llm(source, quantization=quantization, attention_backend="xla")
    found, expected = (dict(each._core.model_runner.store.tensors()) for each in (llm, on_cpu))
    for name, tensor in expected.items():  # A weight that is halfway may be rounded either way.
        assert (found[name] != tensor).mean() < 0.01, name
    plain = {name: tensor.astype("float32") for name, tensor in found.items()}
    assert_generates(llm, unpacked_model(write_folder(source, tmp_path, plain)))


@pytest.mark.parametrize("setting", TYPES)
def test_an_8_bit_kv_cache(family, setting):
    folder, model = family("llama3")
    outputs = run(card_llm(folder, kv_cache_dtype=setting), PROMPTS, greedy(5, logprobs=5))
    with rounding(model, setting):  # A last bit can tip a key to the next 8-bit number.
        assert_logprobs(model, outputs, 0.06)
