"""Bursts, which are several decode steps in one dispatch, give what single steps give."""

import collections
import math
import random
import signal

import numpy as np
import pytest

from benchmarks.card.engine import single_steps
from jaxllm import SamplingParams
from jaxllm.engine.bursts import BurstPlanner
from jaxllm.engine.speculation.speculator import Speculator
from jaxllm.lora.request import LoRARequest
from jaxllm.runner.compilation.burst_compiler import STEPS_BEFORE_COMPILING
from jaxllm.runner.model_runner import ModelRunner
from jaxllm.sampling.settings import Mode
from jaxllm.sampling_params import RequestOutputKind
from jaxllm.scheduler.scheduler import Scheduler
from tests import support
from tests.engine.bursts import (
    assert_same_bits,
    compiled_bursts,
    samples_of,
    without_drafts,
)
from tests.lora.support import random_adapter
from tests.support import drain, greedy, random_prompts, reference_logprobs, run, slow_case

# Without the native kernels, a CPU runs a step layer by layer, and so has no bursts.
pytestmark = support.needs_compiler
ENDLESS = {"ignore_eos": True}


@pytest.fixture
def always_pays(monkeypatch):
    """Lets even a large model, or a sequence that may soon stop, have long bursts."""
    monkeypatch.setattr(BurstPlanner, "_host_share", lambda *_: 1)
    monkeypatch.setattr(BurstPlanner, "_gain", lambda *_: 99)


@pytest.fixture
def planned(monkeypatch):
    """Lists the number of steps of each burst, whether or not it has a program."""
    lengths, execute = [], ModelRunner.execute_burst
    monkeypatch.setattr(
        ModelRunner,
        "execute_burst",
        lambda runner, steps, edits: lengths.append(len(steps)) or execute(runner, steps, edits),
    )
    with without_drafts():
        yield lengths


def assert_transformers_agrees(model, outputs):
    for output in outputs:
        prompt, [sample] = output.prompt_token_ids, output.outputs
        rows = reference_logprobs(model, prompt + sample.token_ids)[len(prompt) - 1 : -1]
        for position, row in zip(sample.logprobs, rows, strict=True):
            found = [score.logprob for score in position.values()]
            np.testing.assert_allclose(found, row[list(position)], atol=2e-3)
            assert max(found) > row.max() - 2e-3


def mixed_params():
    """Sequences that leave a burst at different steps, and use each kind of sampling."""
    kinds = [{"temperature": 0}, {"top_p": 0.9}, {"top_k": 7}]
    return [
        SamplingParams(max_tokens=length, seed=length, logprobs=2, **ENDLESS, **kind)
        for length, kind in zip((30, 13, 21), kinds, strict=True)
    ]


def test_tokens_and_logprobs_are_those_of_single_steps_and_of_transformers(paired):
    llm, model = paired
    outputs = assert_same_bits(llm, random_prompts([3, 14, 9]), mixed_params())
    assert_transformers_agrees(model, outputs)


@pytest.mark.slow
@pytest.mark.optimised
@pytest.mark.parametrize(
    "name", ["gemma3", "qwen3_5", "qwen3_moe", "gpt_oss", "gemma4", "phi3-longrope", "gpt2"]
)
def test_each_kind_of_layer(checkpoint, name):
    folder, model = checkpoint(name)
    outputs = assert_same_bits(support.tiny_llm(folder), random_prompts([3, 50, 9]), mixed_params())
    if name != "phi3-longrope":  # transformers rotates a whole text by its final length.
        assert_transformers_agrees(model, outputs)


@pytest.mark.slow
@pytest.mark.optimised
@pytest.mark.parametrize(
    "options",
    [
        {"logprobs_mode": "processed_logprobs"},
        {"async_scheduling": False},
        {"dtype": "bfloat16", "kv_cache_dtype": "fp8"},
        {"quantization": "int8", "block_size": 2},
    ],
    ids=lambda options: next(iter(options)),
)
def test_other_settings(checkpoint, options):
    llm = support.tiny_llm(checkpoint("qwen2")[0], **options)
    assert_same_bits(llm, random_prompts([3, 50, 9]), mixed_params())


@pytest.mark.slow
def test_each_sequence_keeps_its_adapter_when_others_leave(checkpoint, tmp_path):
    folder, model = checkpoint("qwen2")
    models = [random_adapter(model, tmp_path / str(n), seed=n) for n in (1, 2)]
    adapters = [LoRARequest(str(n), n, str(tmp_path / str(n))) for n in (1, 2)]
    llm = support.tiny_llm(folder, enable_lora=True)
    outputs = assert_same_bits(
        llm, random_prompts([3, 20, 9]), mixed_params(), lora_request=[*adapters, None]
    )
    for its_model, output in zip([*models, model], outputs, strict=True):
        assert_transformers_agrees(its_model, [output])


def random_params(rng):
    extras = [
        {}, {}, ENDLESS, {"n": 2, "temperature": 1}, {"min_tokens": rng.randrange(8)},
        {"logprobs": 2}, {"stream_interval": 3},
    ]  # fmt: skip
    return SamplingParams(
        max_tokens=rng.randint(8, 70),
        seed=rng.randrange(3),
        stop_token_ids=rng.sample(range(300), rng.choice([0, 8])),
        output_kind=rng.choice([RequestOutputKind.CUMULATIVE, RequestOutputKind.FINAL_ONLY]),
        **{"temperature": rng.choice([0, 1])} | rng.choice(extras),
    )


def traffic(llm, seed):
    """Adds requests between steps. Returns the tokens and ends in each one's outputs, by sample."""
    rng, engine, outputs = random.Random(seed), llm.llm_engine, []
    prompts = random_prompts([1, 5, 20], seed, shared=rng.choice([0, 18]))
    for name in "abcdef":
        params, priority = random_params(rng), rng.choice([0, 0, -1])
        engine.add_request(name, rng.choice(prompts), params, priority=priority)
        for _ in range(rng.choice([0, 0, 3, 9])):
            outputs += engine.step()
    found = collections.defaultdict(set)
    for output in outputs + drain(engine):
        for sample in output.outputs:
            ending = sample.finish_reason, sample.stop_reason, len(sample.logprobs or ())
            found[output.request_id, sample.index].add((*sample.token_ids, *ending))
    return found


@pytest.mark.usefixtures("always_pays")
@pytest.mark.parametrize("seeds", [range(4), slow_case(range(4, 60))])
def test_random_traffic_with_stops_preemption_and_shared_prefixes(paired, seeds):
    llm, _ = paired
    before = llm._core.scheduler.preemptions
    with without_drafts():
        with single_steps():
            expected = [traffic(llm, seed) for seed in seeds]
        between = llm._core.scheduler.preemptions
        with compiled_bursts() as lengths:
            assert [traffic(llm, seed) for seed in seeds] == expected
    assert {1, 8} <= set(lengths) and before < between < llm._core.scheduler.preemptions


@pytest.mark.slow
@pytest.mark.usefixtures("always_pays")
def test_a_stream_has_the_same_pieces_and_ends_at_the_same_stop_string(llm):
    params = greedy(40, stop=" nine", output_kind=RequestOutputKind.DELTA)

    def pieces():
        llm.llm_engine.add_request("a", support.COUNT, params)
        return samples_of(drain(llm.llm_engine))

    with without_drafts():
        with single_steps():
            expected = pieces()
        with compiled_bursts() as lengths:
            assert pieces() == expected
    assert 8 in lengths
    assert "".join(piece[1] for piece in expected) == support.COUNT_TEXT + " eight,"


@pytest.mark.usefixtures("always_pays")
def test_bursts_and_drafts_take_turns(paired, monkeypatch):
    llm, _ = paired
    prompt, params = random_prompts([6]), SamplingParams(max_tokens=90, seed=1, **ENDLESS)
    with without_drafts(), single_steps():
        [expected] = support.token_ids(run(llm, prompt, params))
    drafted = []

    def lengths_of(_, sequences, tokens, room):
        return {seq: 3 for seq in sequences if len(seq.output) % 32 > 15}

    def guesses(_, lengths, scheduler):
        drafted.extend(lengths)
        return {seq: [*expected[len(seq.output) :][:2], 0][:n] for seq, n in lengths.items()}

    monkeypatch.setattr(Speculator, "draft_lengths", lengths_of)
    monkeypatch.setattr(Speculator, "guesses", guesses)
    with compiled_bursts() as lengths:
        assert support.token_ids(run(llm, prompt, params)) == [expected]
    assert drafted and 8 in lengths


@pytest.mark.parametrize("presses", [1, 2])
def test_stepping_on_after_ctrl_c_inside_a_burst_loses_and_repeats_nothing(
    paired, monkeypatch, presses
):
    llm, _ = paired
    engine, [prompt] = llm.llm_engine, random_prompts([6])
    params = SamplingParams(max_tokens=30, seed=1, **ENDLESS)
    with without_drafts(), single_steps():
        [expected] = support.token_ids(run(llm, [prompt], params))
    update, calls, outputs = Scheduler.update_from_output, iter(range(99)), []

    def pressing(*arguments):
        for _ in range(presses * (next(calls) == 12)):
            signal.raise_signal(signal.SIGINT)
        update(*arguments)

    monkeypatch.setattr(Scheduler, "update_from_output", pressing)
    params.output_kind = RequestOutputKind.DELTA
    engine.add_request("a", prompt, params)
    with without_drafts(), compiled_bursts() as lengths:
        with pytest.raises(KeyboardInterrupt):
            for _ in range(30):
                outputs += engine.step()
        assert lengths == [8, 8, 8]
        outputs += drain(engine)
    assert support.token_ids(outputs) == [[token] for token in expected]


@pytest.mark.parametrize(
    "needs",
    [
        {"logit_bias": {5: 1}},
        {"min_tokens": 20},
        {"allowed_token_ids": [5, 6]},
        slow_case({"repetition_penalty": 1.2}),
        slow_case({"logprobs": 33}),
        slow_case({"logprob_token_ids": [4]}),
        slow_case({"hidden_states": [-1]}),
    ],
    ids=lambda needs: next(iter(needs)),
)
def test_one_request_that_needs_the_host_keeps_its_batch_on_single_steps(paired, planned, needs):
    params = [greedy(20, **ENDLESS), greedy(20, **ENDLESS, **needs)]
    run(paired[0], random_prompts([3, 4]), params)
    assert not planned


def test_bursts_begin_once_min_tokens_is_reached(paired, planned):
    run(paired[0], random_prompts([3]), greedy(30, min_tokens=10, **ENDLESS))
    assert 8 in planned and sum(planned) <= 20


def test_a_sequence_that_may_stop_gets_longer_bursts_as_it_goes_on(paired, planned):
    llm, prompt = paired[0], random_prompts([3])
    [tokens] = support.token_ids(run(llm, prompt, greedy(41, **ENDLESS)))
    assert planned == [8] * 5
    planned.clear()
    run(llm, prompt, greedy(41, stop_token_ids=[min({*range(99)} - {*tokens})], **ENDLESS))
    assert planned[:3] == [1, 1, 1] and 8 in planned


def test_a_model_whose_steps_dwarf_the_hosts_work_gets_no_bursts_on_a_cpu(llm, planned):
    run(llm, support.COUNT, greedy(10, **ENDLESS))
    assert not planned


def test_a_program_is_compiled_in_the_background_after_a_while_and_changes_nothing(dummy):
    llm, prompt = dummy(spec_method="none"), random_prompts([3])
    compiler = llm._core.model_runner._bursts
    params = SamplingParams(max_tokens=STEPS_BEFORE_COMPILING, seed=0, **ENDLESS)
    first = run(llm, prompt, params)
    support.finish_precompiling()
    assert not compiler.ready
    run(llm, prompt, params)
    with support.compilations() as compiled:
        assert samples_of(run(llm, prompt, params)) == samples_of(first)
    assert len(compiler.ready) == 1 and not compiled


@pytest.mark.optimised
@pytest.mark.parametrize(
    "options", [{}, slow_case({"quantization": "int8"}), slow_case({"quantization": "int4"})]
)
def test_a_burst_copies_neither_the_kv_cache_nor_a_table_of_weights(dummy, options):
    vocab = {"hf_overrides": {"vocab_size": 8192}}
    llm = dummy(dtype="bfloat16", num_gpu_blocks_override=999, **vocab | options)
    runner = llm._core.model_runner
    shape = runner._burst_shape(runner._decode_packing(1), 1, 8, Mode.GREEDY)
    program = runner._programs.lower_burst(shape, *runner._burst_arguments(shape, [])).compile()
    assert program.memory_analysis().temp_size_in_bytes < 8192 * 64 < runner._cache.arrays[0].nbytes


def test_a_program_that_outgrows_the_memory_plan_is_not_used(paired, monkeypatch):
    runner = paired[0]._core.model_runner
    monkeypatch.setattr(runner._bursts, "ready", set())
    monkeypatch.setattr(runner._bursts, "_temporaries", 0)
    runner.burst_warmup_tasks([8])[0]()
    assert not runner._bursts.ready
    monkeypatch.setattr(runner._bursts, "_temporaries", math.inf)
    runner.burst_warmup_tasks([8])[0]()
    assert runner._bursts.ready


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"num_scheduler_steps": 1}, []),
        ({"num_scheduler_steps": 3}, [3, 3, 3]),
        slow_case({"batch_invariant": True}, []),
        slow_case({"return_sampling_mask": True}, []),
    ],
)
def test_settings_limit_bursts(dummy, planned, options, expected):
    run(dummy(**options), random_prompts([3]), greedy(10, **ENDLESS))
    assert planned == expected


@pytest.mark.parametrize("steps", [0, 65, 2.5])
def test_a_bad_number_of_steps_is_refused(dummy, steps):
    with pytest.raises(ValueError, match="num_scheduler_steps"):
        dummy(num_scheduler_steps=steps)
