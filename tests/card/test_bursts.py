"""Bursts on a card: the bits of single steps, from CUDA graphs for which the host never waits."""

import jax
import pytest

from jaxllm import SamplingParams
from jaxllm.engine.bursts import BurstPlanner
from jaxllm.lora.request import LoRARequest
from tests import support
from tests.card.support import PROMPTS, TOLERANCE, assert_logprobs, card_llm
from tests.engine.bursts import assert_same_bits, compiled_bursts, without_drafts
from tests.lora.support import random_adapter
from tests.simulator.counters import counts
from tests.support import random_prompts

pytestmark = pytest.mark.gpu


def ending_apart(**options):
    """Three sequences, of which two leave inside a burst."""
    common = {"ignore_eos": True, "logprobs": 3, **options}
    return [SamplingParams(max_tokens=n, seed=n, **common) for n in (14, 6, 10)]


@pytest.mark.any_card
@pytest.mark.parametrize(
    ("name", "sampling"),
    [
        ("qwen3", {"top_p": 0.9, "top_k": 20}),
        ("gemma3", {"temperature": 0}),
        ("qwen3_5", {}),
        ("qwen3_moe", {"temperature": 0}),
    ],
)
def test_a_burst_gives_the_bits_of_single_steps_and_the_logprobs_of_transformers(
    family, name, sampling
):
    folder, model = family(name)
    outputs = assert_same_bits(card_llm(folder), PROMPTS, ending_apart(**sampling))
    # In float16, one of Gemma's positions here is off by 0.06, on a CPU too.
    assert_logprobs(model, outputs, 1.5 * TOLERANCE["float16"])


@pytest.mark.any_card
def test_with_an_adapter_and_a_prefix_that_is_read_together(family, tmp_path):
    folder, model = family("llama3")
    adapted = random_adapter(model, tmp_path)
    llm, adapter = card_llm(folder, enable_lora=True), LoRARequest("a", 1, str(tmp_path))
    params = SamplingParams(max_tokens=10, seed=0, n=4, logprobs=3, ignore_eos=True)
    outputs = assert_same_bits(llm, random_prompts([130]), params, lora_request=adapter)
    assert_logprobs(adapted, outputs)


@support.needs_mosaic
@pytest.mark.skipif(not support.SIMULATED, reason="needs the simulator's counts")
@pytest.mark.parametrize("steps", [8, 1])
def test_each_step_is_one_graph_and_the_host_never_waits_inside(family, steps, monkeypatch):
    if steps == 1:  # That is what a large model gets.
        monkeypatch.setattr(BurstPlanner, "_host_share", lambda *_: 0.01)
    llm = card_llm(family("qwen3")[0])
    engine, runner = llm.llm_engine, llm._core.model_runner
    support.finish_precompiling()
    engine.add_request("a", [5, 6, 7], SamplingParams(max_tokens=99, ignore_eos=True))

    def counts_of(bursts):
        for _ in range(bursts):
            engine.step()
        jax.block_until_ready(runner._cache)
        return counts()

    with without_drafts(), compiled_bursts() as lengths:
        counts_of(5)
        found = counts_of(4)
    engine.abort_request("a")
    assert lengths == [steps] * 8
    assert (found["graph launches"], found["uploads"]) == (4 * steps, 4)
    assert found["downloads"] <= 5  # That of the burst before may still have been under way.
    assert "waits" not in found and "graphs instantiated" not in found
    # Only the loop's counter is set outside, and only the nodes that touch the buffer are updated.
    assert found.get("launches outside graphs", 0) + found.get("copies", 0) <= 2 * 4
    assert found.get("nodes updated", 0) < found["graph nodes run"] / steps / 2
