"""Good, bad and random drafts all give the tokens and logprobs of plain decoding."""

import itertools

import numpy as np
import pytest

from benchmarks.lora import random_adapter
from jaxllm import SamplingParams
from jaxllm.engine.requests.sequence import GenerationSequence
from jaxllm.engine.speculation.speculator import Speculator
from jaxllm.runner.model_runner import ModelRunner
from jaxllm.sampling_params import RequestOutputKind
from jaxllm.scheduler.scheduler import Scheduler
from tests.speculation.support import (
    Oracle,
    assert_any_draft_gives_plain_outputs,
    counters,
    plainly,
    proposing,
    speculating,
)
from tests.support import (
    assert_greedy,
    assert_idle,
    drain,
    greedy,
    random_prompts,
    run,
    slow_case,
    tiny_llm,
    token_ids,
)


def _by_history(history, logits):
    recent = history.tokens[history.length - 1] + history.tokens[history.length - 2]
    return logits.at[(recent + history.length) % 300].add(2.0)


KINDS = [
    {"temperature": 0, "logprobs": 2, "prompt_logprobs": 1},
    {"temperature": 0.8, "n": 3},
    {"top_p": 0.8, "logprobs": 0, "repetition_penalty": 1.3},
    {"top_k": 20, "logprob_token_ids": [3, 4], "hidden_states": [1, -1]},
    {"min_p": 0.01, "logprobs": 3, "logits_processors": [_by_history]},
    {"allowed_token_ids": [5, 6, 7, 8], "frequency_penalty": 0.9, "presence_penalty": 0.5},
    {"allowed_token_ids": [5, 6, 7, 8], "stop_token_ids": [6], "min_tokens": 9, "logprobs": 1},
    {"stop_token_ids": list(range(0, 300, 9)), "logit_bias": {4: 3.0}},
]
PROMPTS = random_prompts([3, 40, 17, 9]) + random_prompts([1, 2, 15, 30], seed=1, shared=33)
PARAMS = [SamplingParams(seed=n, max_tokens=22 + n, **kind) for n, kind in enumerate(KINDS)]


@pytest.fixture(scope="module")
def engine(checkpoint):
    folder, model = checkpoint("qwen2")
    return tiny_llm(folder, **speculating(num_gpu_blocks_override=10, enable_lora=True)), model


def test_every_sampling_option_with_chunks_and_preemption(engine):
    llm, model = engine
    expected = assert_any_draft_gives_plain_outputs(llm, PROMPTS, PARAMS)
    assert_greedy(model, expected[:1], 22)
    assert llm._core.scheduler.preemptions


def test_with_adapters(engine):
    llm, _ = engine
    adapters = [random_adapter(llm, 1), None, random_adapter(llm, 2), None]
    assert_any_draft_gives_plain_outputs(llm, PROMPTS[:4], PARAMS[:4], lora_request=adapters)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("qwen3_5", {}),
        ("gemma3", {"block_size": 4, "num_gpu_blocks_override": 40}),
        slow_case("phi3-longrope", {}),
        slow_case("gemma4", {}),
        slow_case(
            "gpt_oss", {"kv_cache_dtype": "fp8", "batch_invariant": True, "max_num_seqs": 16}
        ),
        slow_case("qwen3_next", {"attention_backend": "xla"}),
        slow_case("mixtral", {"async_scheduling": False, "max_num_seqs": 1}),
    ],
)
def test_recurrent_layers_windows_and_other_families(checkpoint, name, options):
    folder, model = checkpoint(name)
    llm = tiny_llm(folder, **speculating(**options))
    params = [greedy(30, logprobs=1)] * 4 + [SamplingParams(seed=1, max_tokens=40, n=2)] * 2
    expected = assert_any_draft_gives_plain_outputs(llm, PROMPTS[2:], params)
    if name != "phi3-longrope" and "kv_cache_dtype" not in options:
        assert_greedy(model, expected[:4], 30)


@pytest.mark.optimised
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("qwen2-sliding", {}),
        slow_case("qwen3_5", {"dtype": "bfloat16"}),
        slow_case("qwen2", {"attention_backend": "xla"}),
    ],
)
def test_batch_invariant_outputs_keep_every_bit(checkpoint, name, options):
    folder, options = checkpoint(name)[0], {"batch_invariant": True, "max_num_seqs": 8, **options}
    llm = tiny_llm(folder, **speculating(**options))
    expected = assert_any_draft_gives_plain_outputs(llm, PROMPTS, PARAMS, tolerance=0)
    other = run(tiny_llm(folder, **options), PROMPTS, PARAMS)
    assert [o.outputs[0].logprobs for o in other] == [o.outputs[0].logprobs for o in expected]


@pytest.mark.parametrize("length", range(14, 20))
def test_a_page_with_a_wrong_draft_is_never_served_from_the_prefix_cache(engine, length):
    """The request ends on a token that its draft did not have, around the end of a page."""
    llm, model = engine
    prompt = random_prompts([16], seed=length)
    [expected] = plainly(llm, prompt, greedy(30))
    tokens = expected.outputs[0].token_ids
    stopping = greedy(30, stop_token_ids=[tokens[length - 1]], min_tokens=0)
    with proposing(llm, Oracle([expected], 0)):
        run(llm, prompt, stopping)
    again = run(llm, [prompt[0] + tokens[:24]], greedy(4, logprobs=0))
    assert token_ids(again) == [tokens[24:28]]
    assert_greedy(model, again, 4)


def test_right_drafts_take_fewer_steps_and_are_counted(engine):
    llm, _ = engine
    expected = plainly(llm, PROMPTS[:1], greedy(40))
    before, engine = counters(llm), llm.llm_engine
    with proposing(llm, Oracle(expected, 1)):
        engine.add_request("a", PROMPTS[0], greedy(40, output_kind=RequestOutputKind.DELTA))
        deltas = [output.outputs[0].token_ids for output in drain(engine)]
    assert [*itertools.chain(*deltas)] == token_ids(expected)[0]
    drafts, tokens, accepted, *by_position = counters(llm) - before
    assert tokens == accepted == 40 - len(deltas)
    assert by_position == [sum(len(delta) > n + 1 for delta in deltas) for n in range(5)]
    assert drafts == np.count_nonzero([len(delta) - 1 for delta in deltas]) > 5


@pytest.mark.parametrize(
    "place",
    [
        (Speculator, "guesses"),
        (ModelRunner, "sample_tokens"),
        (GenerationSequence, "append"),
        (Scheduler, "drop_drafts"),
    ],
    ids=lambda place: place[1],
)
def test_an_interrupted_step_loses_and_repeats_no_token(engine, monkeypatch, place):
    llm, _ = engine
    params = greedy(30, logprobs=0, output_kind=RequestOutputKind.DELTA)
    expected = plainly(llm, PROMPTS[:1], params)
    method, calls, found = getattr(*place), itertools.count(1), []

    def interrupted(*args):
        result = method(*args)
        if next(calls) in (3, 5):
            raise KeyboardInterrupt
        return result

    with proposing(llm, Oracle(expected, 0.8)):
        monkeypatch.setattr(*place, interrupted)
        llm.llm_engine.add_request("a", PROMPTS[0], params)
        interrupts = 0
        while llm.llm_engine.has_unfinished_requests():
            try:
                found += itertools.chain(*token_ids(llm.llm_engine.step()))
            except KeyboardInterrupt:
                interrupts += 1
    assert (interrupts, found) == (2, token_ids(expected)[0])
    assert_idle(llm)
