"""Latent attention with the features that reach a card's kernels, against transformers."""

import pytest

from jaxllm.lora.request import LoRARequest
from jaxllm.models.layers import latent
from tests.card.support import PROMPTS, assert_generates, assert_logprobs, card_llm
from tests.lora.support import random_adapter
from tests.models.test_latent_attention import PROJECTIONS, rounding
from tests.quantisation.support import quantised_pair
from tests.support import greedy, needs_mosaic, run

pytestmark = [pytest.mark.gpu, needs_mosaic]


def test_adapters_share_a_batch(family, tmp_path):
    folder, base = family("deepseek_v3")
    models, requests = [base], [None]
    for n, modules in enumerate([["kv_b_proj"], PROJECTIONS], 1):
        models.append(random_adapter(base, tmp_path / str(n), n, target_modules=modules))
        requests.append(LoRARequest(str(n), n, tmp_path / str(n)))
    llm = card_llm(folder, enable_lora=True, max_loras=2)
    outputs = run(llm, PROMPTS, greedy(4, logprobs=5), lora_request=requests)
    for model, output in zip(models, outputs, strict=True):
        assert_logprobs(model, [output])
    with pytest.raises(AssertionError):
        assert_logprobs(base, outputs[1:2])


@pytest.mark.any_card
def test_a_large_step_multiplies_only_the_rows_that_it_needs(family, monkeypatch):
    monkeypatch.setattr(latent, "_FEW_TOKENS", 16)
    folder, model = family("glm4_moe_lite")
    assert_generates(card_llm(folder), model)


@pytest.mark.any_card
def test_block_fp8_weights_and_an_8_bit_kv_cache(family, tmp_path):
    folder, model = quantised_pair(family("deepseek_v3")[0], tmp_path, "fp8-exponents")
    with rounding(model, 1):
        assert_generates(card_llm(folder, kv_cache_dtype="fp8"), model, 0.1)
