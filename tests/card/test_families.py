"""Every family through a card's kernels in 16 bits, against transformers in float32."""

import numpy as np
import pytest

from jaxllm.runner.kernels.ops import MosaicOps
from pallas_kernels.attention.xla import XlaAttention
from pallas_kernels.delta_net.tiled import TiledDeltaNet
from tests import support
from tests.card.support import TOLERANCE, assert_generates, card_checkpoint, card_llm, structure_of
from tests.pooling.test_transformers import encoded, forward
from tests.support import needs_mosaic, on_any_card, random_prompts, this_card

pytestmark = [pytest.mark.gpu, needs_mosaic]

# Between them, these take every kernel. The other families differ from them only in XLA's part.
ON_EVERY_CARD = "llama3", "gemma2", "gemma4-moe", "gpt_oss", "qwen3_5_moe", "nemotron_h"


@pytest.mark.parametrize(
    "name", [n if n in ON_EVERY_CARD else on_any_card(n) for n in support.TINY]
)
def test_in_float16(family, name):
    folder, model = family(name)
    assert_generates(llm := card_llm(folder), model)
    structure = structure_of(llm)
    assert not any(isinstance(each, XlaAttention) for each in structure.backends)
    assert isinstance(structure.ops, MosaicOps)
    is_recurrent = name.startswith(("qwen3_5", "qwen3_n", "nemotron_h", "granitemoehybrid"))
    assert isinstance(structure.backends[-1], TiledDeltaNet) == is_recurrent


@pytest.mark.parametrize("name", ["llama3", "qwen3_5", on_any_card("gpt_oss")])
def test_in_bfloat16(family, name):
    """A T4 has no such products, so there this is XLA, beside the kernel for recurrent decoding."""
    folder, model = family(name)
    backend = "auto" if this_card().capability < 80 else "mosaic"
    llm = card_llm(folder, dtype="bfloat16", attention_backend=backend)
    assert_generates(llm, model, TOLERANCE["bfloat16"])


@pytest.mark.parametrize(
    "backend",
    ["mosaic", "wgmma", pytest.param("triton", marks=pytest.mark.triton), on_any_card("xla")],
)
def test_each_attention_backend_with_windows_and_few_pages(family, backend):
    if backend == "wgmma" and this_card().capability != 90:
        pytest.skip("needs sm_90")
    folder, model = family("gemma3")
    llm = card_llm(folder, attention_backend=backend, num_gpu_blocks_override=9, max_model_len=144)
    assert_generates(llm, model)


@pytest.mark.parametrize("name", ["bert", *map(on_any_card, [*support.ENCODERS][1:])])
def test_encoders(tmp_path, name):
    model, prompts = card_checkpoint(name, tmp_path, ""), random_prompts([1, 100, 17, 50])
    prompts = [[max(token, 2) for token in prompt] for prompt in prompts]  # 1 is RoBERTa's padding.
    found = encoded(
        card_llm(tmp_path, max_model_len=126), "token_embed", prompts, use_activation=False
    )
    # Gemma's gains of about 2 make its attention sharp, so float16 errs as much on a CPU.
    tolerance = TOLERANCE["float16"] * (8 if name == "embeddinggemma" else 1)
    for prompt, states in zip(prompts, found, strict=True):
        np.testing.assert_allclose(states, forward(model, prompt), atol=tolerance)
