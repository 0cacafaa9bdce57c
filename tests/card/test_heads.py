"""The heads that draft, through a card's kernels in 16 bits, against NumPy."""

import re

import pytest

from benchmarks.card.heads import write_head_config
from benchmarks.shapes import write_config
from jaxllm import SamplingParams
from jaxllm.engine.speculation.speculator import Acceptance
from tests import support
from tests.card.support import assert_logprobs, card_llm
from tests.card.test_real_shapes import dry_run
from tests.speculation.heads import DFlash, Eagle3
from tests.speculation.support import counters
from tests.speculation.test_heads import (
    PROMPTS,
    SLIDING,
    assert_logits,
    engine_with,
    showing_logits,
)
from tests.support import greedy, run

pytestmark = pytest.mark.gpu


@pytest.fixture(autouse=True)
def always_draft(monkeypatch):
    monkeypatch.setattr(Acceptance, "rate", lambda self, evidence: 1.0)


def written(method, model, folder):
    if method == "eagle3":
        reads = {"eagle_config": {"eagle_aux_hidden_state_layer_ids": [0, 1, 1]}}
        return Eagle3(model, folder, draft_vocab_size=128, **reads)
    return DFlash(
        model, folder, layers={"head_dim": 64, "sliding_window": 19, **SLIDING}, reads=(0, 1)
    )


@pytest.mark.parametrize("method", ["eagle3", "dflash"])
def test_draft_logits_are_the_references(family, tmp_path, method):
    folder, model = family("llama3")
    head = written(method, model, tmp_path)
    with showing_logits():
        assert_logits(engine_with(head, folder, card_llm), head, tolerance=0.05, length=8)


@pytest.mark.any_card
@pytest.mark.parametrize("method", ["eagle3", "dflash"])
def test_all_programs_compile_ahead_and_outputs_are_the_targets(family, tmp_path, method):
    folder, model = family("llama3")
    llm = engine_with(written(method, model, tmp_path), folder, card_llm)
    with support.compilations() as compiled:
        run(llm, PROMPTS, SamplingParams(seed=0, top_p=0.9, max_tokens=5))
        outputs = run(llm, PROMPTS, greedy(5, logprobs=3))
    names = [each["fun_name"] for each in compiled]
    assert counters(llm)[1] and not [name for name in names if "follow" in name or "draft" in name]
    assert names, "The logprobs compile on first use, which shows that compiling is seen."
    assert_logprobs(model, outputs)


@pytest.mark.any_card
@pytest.mark.skipif(not support.SIMULATED, reason="needs the simulator")
@pytest.mark.parametrize("method", ["eagle3", "dflash"])
def test_a_head_of_a_real_size_runs_within_the_memory_plan(tmp_path, method):
    shape, changes = "qwen3-0.6b", {"num_hidden_layers": 2}
    head = write_head_config(method, write_config(shape, tmp_path, **changes), tmp_path / "head")
    options = {"spec_model": head, "max_num_batched_tokens": 128, "max_num_seqs": 16}
    found, log = dry_run(shape, changes, options)
    assert "Loading the drafter" in log
    assert not re.search("their check|in a step|ran out of memory|without speculation", log), log
    assert found["peak"] <= found["planned"] <= found["limit"]
