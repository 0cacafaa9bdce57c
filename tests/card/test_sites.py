"""Reading, steering and patching inside layers on a card, against hooks on transformers' model."""

import numpy as np
import pytest

from tests.card.support import BACKEND, card_llm
from tests.steering.support import assert_readings_agree
from tests.steering.test_everywhere import assert_grid_agrees, with_words
from tests.support import assert_idle, greedy, needs_mosaic, on_any_card, random_prompts, run
from tests.training.test_interventions import assert_gradients_agree

pytestmark = [pytest.mark.gpu, needs_mosaic]


@pytest.mark.parametrize(
    "name", ["llama3", *map(on_any_card, ("qwen3_moe", "qwen3_5", "gpt_oss", "gemma4"))]
)
def test_readings_and_steering_in_a_mixed_batch(family, name):
    folder, model = family(name)
    llm = card_llm(folder, max_model_len=96, max_num_batched_tokens=128)
    # A recurrent layer normalises outputs that may be near zero, so it has outliers.
    assert_readings_agree(llm, model, tokens=3, atol=0.25 if name == "qwen3_5" else 0.05)
    assert_idle(llm)


@pytest.mark.parametrize(
    ("name", "part"), [on_any_card("qwen3", "residual"), on_any_card("qwen3_5_moe", "mlp")]
)
def test_a_grid_of_patches(family, name, part):
    folder, model = family(name)
    llm = with_words(folder, dtype="float16", attention_backend=BACKEND, num_gpu_blocks_override=48)
    assert_grid_agrees(llm, model, part, length=9, atol=0.2 if name == "qwen3_5_moe" else 0.05)


@pytest.mark.parametrize("name", [*map(on_any_card, ("qwen2", "qwen3_moe", "qwen3_5"))])
def test_gradients(family, name):
    folder, model = family(name)
    assert_gradients_agree(card_llm(folder, dtype="float32", attention_backend="xla"), model)


@pytest.mark.any_card
def test_a_neighbours_sites_change_no_bit_under_batch_invariant(family):
    llm = card_llm(family("llama3")[0], batch_invariant=True)
    (own, other), params = random_prompts([20, 9]), greedy(3, logprobs=5, entropy=True)
    [alone] = run(llm, [own], params)
    llm.reset_prefix_cache()
    beside, reader = run(llm, [own, other], [params, greedy(4, prompt_attentions=[0])])
    assert beside.outputs[0] == alone.outputs[0]
    np.testing.assert_allclose(reader.prompt_attentions[0].sum(axis=2), 1, atol=1e-5)
