"""Every weight format and the 8-bit KV cache on a card, against transformers on the same values."""

import jax
import pytest

from tests.card.support import PROMPTS, assert_generates, assert_logprobs, card_llm
from tests.engine.test_kv_cache_dtype import TYPES, rounding
from tests.quantisation.support import FORMATS, LINEAR, quantised_pair, unpacked_model, write_folder
from tests.support import greedy, on_any_card, run

pytestmark = pytest.mark.gpu

# These have each code that the kernel decodes. The others are repacked into the same.
ON_EVERY_CARD = "awq", "gptq-v2-8-bits", "fp8-channel", "nf4"


@pytest.mark.parametrize(
    "format", [n if n in ON_EVERY_CARD else on_any_card(n) for n in FORMATS if n != "mxfp4"]
)
def test_quantised_checkpoints(family, format, tmp_path):
    folder, model = quantised_pair(family("llama3")[0], tmp_path, format, f"{LINEAR}|lm_head")
    assert_generates(card_llm(folder), model, 0.1)


@pytest.mark.parametrize(
    ("name", "format", "pattern"),
    [
        ("gpt_oss", "mxfp4", r"experts\.\w+_proj$"),
        on_any_card("qwen3_moe", "gptq-desc-act", LINEAR),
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
