"""Ctrl-C, wherever it lands."""

import contextlib
import itertools
import os
import signal
import sys

import pytest

import jaxllm
from benchmarks.soak import soak
from jaxllm import LLM, PoolingParams, SamplingParams
from jaxllm.engine.metrics.statistics import Statistics
from jaxllm.engine.progress import Progress
from jaxllm.engine.requests.generation import GenerationRequest
from jaxllm.engine.requests.sequence import GenerationSequence
from jaxllm.engine.text.detokenizer import Detokenizer
from jaxllm.runner.model_runner import ModelRunner
from jaxllm.sampling_params import BeamSearchParams, RequestOutputKind
from jaxllm.scheduler.input_batch import InputBatch
from jaxllm.scheduler.scheduler import Scheduler
from tests.support import (
    COUNT,
    COUNT_IDS,
    COUNT_TEXT,
    assert_idle,
    drain,
    greedy,
    random_prompts,
    run,
    token_ids,
)


@pytest.fixture
def interrupt(monkeypatch):
    """Raises KeyboardInterrupt once, as a method's nth call returns."""

    def after(owner, name, nth):
        method, calls = getattr(owner, name), itertools.count(1)

        def wrapper(*args, **kwargs):
            result = method(*args, **kwargs)
            if next(calls) == nth:
                raise KeyboardInterrupt
            return result

        monkeypatch.setattr(owner, name, wrapper)

    return after


@pytest.mark.parametrize(
    "place",
    [
        (Scheduler, "add"),
        (InputBatch, "admit"),
        (InputBatch, "commit"),
        (ModelRunner, "execute_model"),
        (GenerationSequence, "append"),
        (Progress, "update"),
    ],
    ids=lambda place: place[1],
)
def test_an_interrupted_generate_leaves_nothing_behind(llm, interrupt, place):
    interrupt(*place, 3)
    with pytest.raises(KeyboardInterrupt):
        run(llm, [f"Chapter {n}" for n in range(8)], greedy(200, ignore_eos=True))
    assert_idle(llm)
    [output] = run(llm, COUNT, greedy(8))
    assert output.outputs[0].text == COUNT_TEXT


@pytest.mark.parametrize(
    "place",
    [
        (ModelRunner, "execute_model", 2),
        (Detokenizer, "step", 3),
        (Detokenizer, "step", 5),  # On the last token, as are the rest.
        (GenerationSequence, "append", 5),
        (InputBatch, "release", 1),
        (GenerationRequest, "outputs", 6),
    ],
    ids=lambda place: f"{place[1]}-{place[2]}",
)
@pytest.mark.parametrize("kind", [RequestOutputKind.CUMULATIVE, RequestOutputKind.DELTA])
@pytest.mark.usefixtures("no_drafts")
def test_stepping_on_after_an_interruption_loses_and_repeats_nothing(llm, interrupt, place, kind):
    engine, outputs = llm.llm_engine, []
    for name in "ab":
        engine.add_request(name, COUNT, greedy(3, output_kind=kind))
    interrupt(*place)
    with pytest.raises(KeyboardInterrupt):
        for _ in range(10):
            outputs += engine.step()
    for _ in range(10):
        outputs += engine.step()
    assert not engine.has_unfinished_requests()
    for name in "ab":
        own = [output for output in outputs if output.request_id == name]
        assert [output.finished for output in own] == [False] * (len(own) - 1) + [True]
        parts = [o.outputs[0] for o in (own if kind is RequestOutputKind.DELTA else own[-1:])]
        assert "".join(part.text for part in parts) == " four, five"
        assert [token for part in parts for token in part.token_ids] == COUNT_IDS[:3]


def test_a_request_that_ended_just_before_an_interruption_is_counted(dummy, interrupt):
    engine = dummy(disable_log_stats=False).llm_engine
    engine.add_request("a", [1, 2], greedy(1))
    interrupt(Statistics, "record_tokens", 1)
    with pytest.raises(KeyboardInterrupt):
        drain(engine)
    assert len(drain(engine)) == 1
    ended = (m for m in engine.get_metrics() if m.name == "vllm:request_success" and m.value)
    assert [(m.labels["finished_reason"], m.value) for m in ended] == [("length", 1)]


def test_an_interrupted_generate_spares_the_requests_of_the_engine(llm, interrupt):
    llm.llm_engine.add_request("other", COUNT, greedy(8))
    interrupt(Detokenizer, "step", 5)
    with pytest.raises(KeyboardInterrupt):
        run(llm, "Chapter 1", greedy(200))
    assert drain(llm.llm_engine)[-1].outputs[0].text == COUNT_TEXT


@contextlib.contextmanager
def interrupted_at(nth):
    """Raises at the nth place in jaxllm where Python looks for signals: a call, or C's return."""
    root, seen = os.path.dirname(jaxllm.__file__), itertools.count()

    def profile(frame, event, _):
        inside = event in ("call", "c_return") and frame.f_code.co_filename.startswith(root)
        # A generator that is being closed has nobody to raise to.
        if inside and frame.f_code.co_name != "<genexpr>" and next(seen) == nth:
            raise KeyboardInterrupt

    sys.setprofile(profile)
    try:
        yield seen
    finally:
        sys.setprofile(None)


def sweep(scenario, stride):
    """Runs it once whole, and then with an interrupt at every so many places."""
    places = next(scenario(-1))
    assert places > 500
    for nth in range(0, places, stride):
        scenario(nth)


STRIDES = [17, pytest.param(1, marks=pytest.mark.slow)]


@pytest.mark.parametrize("stride", STRIDES)
def test_at_any_instant_generate_leaves_nothing_pending_and_keeps_what_finished(tiny, stride):
    prompts, params = random_prompts([3, 20, 5]), [greedy(n, logprobs=0) for n in (1, 4, 2)]
    expected, kept = token_ids(run(tiny, prompts, params)), set()

    def scenario(nth):
        tiny.reset_prefix_cache()
        tiny.partial_outputs.clear()
        try:
            with interrupted_at(nth) as seen:
                outputs = run(tiny, prompts, params)
            assert token_ids(outputs) == expected
        except KeyboardInterrupt:
            kept.add(frozenset(tiny.partial_outputs))
            for index, output in tiny.partial_outputs.items():
                assert output.outputs[0].token_ids == expected[index]
        assert_idle(tiny)
        return seen

    sweep(scenario, stride)
    assert kept == set(map(frozenset, [(), [0], [0, 2], [0, 1, 2]]))


@pytest.mark.parametrize("stride", STRIDES)
def test_at_any_instant_stepping_loses_and_repeats_nothing(tiny, stride):
    engine, prompts = tiny.llm_engine, random_prompts([3, 40, 5])
    delta = SamplingParams(n=2, seed=1, max_tokens=3, output_kind=RequestOutputKind.DELTA)
    params = [delta, greedy(2, prompt_logprobs=0), PoolingParams(task="embed")]
    results = []

    def scenario(nth):
        tiny.reset_prefix_cache()
        for name, prompt, its_params in zip("abc", prompts, params, strict=True):
            engine.add_request(name, prompt, its_params)
        outputs = []
        with contextlib.suppress(KeyboardInterrupt), interrupted_at(nth) as seen:
            while engine.has_unfinished_requests():
                outputs += engine.step()
        outputs += drain(engine)
        assert sorted(o.request_id for o in outputs if o.finished) == ["a", "b", "c"]
        pieces = [
            (o.request_id, s.index, s.token_ids)
            for o in outputs
            if o.request_id != "c"
            for s in o.outputs
        ]
        results.append(sorted(pieces, key=lambda piece: piece[:2]))
        assert results[-1] == results[0]
        assert_idle(tiny)
        return seen

    sweep(scenario, stride)


@pytest.mark.parametrize("presses", [1, 2])
@pytest.mark.usefixtures("no_drafts")
def test_a_real_ctrl_c_inside_a_donated_call(tiny, monkeypatch, presses, caplog):
    prompts, params = random_prompts([40, 9]), [greedy(1), greedy(50)]
    expected, programs = token_ids(run(tiny, prompts, params)), tiny._core.model_runner._programs
    forward, calls, usual = programs.forward, itertools.count(), signal.getsignal(signal.SIGINT)

    def pressed(*args, **options):
        result = forward(*args, **options)
        # The pool is consumed, and its successor not yet stored.
        for _ in range(presses if next(calls) == 5 else 0):
            signal.raise_signal(signal.SIGINT)
        return result

    monkeypatch.setattr(programs, "forward", pressed)
    with pytest.raises(KeyboardInterrupt):
        run(tiny, prompts, params)
    assert signal.getsignal(signal.SIGINT) is usual
    assert list(tiny.partial_outputs) == [0] and "partial_outputs" in caplog.text
    assert_idle(tiny)
    outputs = run(tiny, prompts, params)
    assert token_ids(outputs) == expected
    assert outputs[0].num_cached_tokens == (39 if presses == 1 else 0)


@pytest.mark.parametrize(
    "call",
    [
        lambda llm, prompts: llm.embed(prompts, use_tqdm=False),
        lambda llm, prompts: llm.score(prompts[0], prompts, use_tqdm=False),
        lambda llm, prompts: llm.beam_search(prompts, BeamSearchParams(2, 1), concurrency_limit=1),
    ],
    ids=["embed", "score", "beam_search"],
)
def test_other_calls_keep_outputs_of_their_own_kind(tiny, interrupt, call):
    prompts = random_prompts([15] * 12)
    kind = type(call(tiny, prompts)[0])
    tiny.reset_prefix_cache()
    interrupt(ModelRunner, "execute_model", 5)
    with pytest.raises(KeyboardInterrupt):
        call(tiny, prompts)
    kept = dict(tiny.partial_outputs)
    assert 0 < len(kept) < 12 and {type(output) for output in kept.values()} == {kind}
    with pytest.raises(ValueError, match="empty"):
        run(tiny, [[]], greedy(1))
    assert tiny.partial_outputs == kept


def test_a_stream_keeps_what_it_had_not_yielded_to_an_interrupted_loop(tiny):
    with pytest.raises(KeyboardInterrupt):
        for _ in tiny.stream(random_prompts([3] * 4), greedy(1)):
            raise KeyboardInterrupt
    assert list(tiny.partial_outputs) == [1, 2, 3]
    with pytest.raises(KeyboardInterrupt):
        for _ in tiny.stream(random_prompts([3]), greedy(1)):
            raise KeyboardInterrupt
    assert tiny.partial_outputs == {}


class Pressed(list):
    def __iter__(self):
        raise KeyboardInterrupt


@pytest.mark.parametrize(
    "call",
    [
        *(LLM.generate, LLM.loglikelihood, LLM.embed, LLM.classify),
        lambda llm, prompts: llm.chat(prompts, chat_template="{{ 1 }}"),
        lambda llm, prompts: llm.encode(prompts, pooling_task="embed"),
        lambda llm, prompts: llm.score("a", prompts),
        lambda llm, prompts: llm.beam_search(prompts, BeamSearchParams(2, 1)),
    ],
)
def test_a_ctrl_c_while_prompts_are_read_keeps_nothing_of_an_earlier_call(llm, call):
    llm.partial_outputs[0] = "earlier"
    with pytest.raises(KeyboardInterrupt):
        call(llm, Pressed())
    assert llm.partial_outputs == {}


@pytest.mark.slow
def test_a_short_soak():
    report = soak(150, seconds_between_interrupts=0.15, compared=30)
    counts = report.counts
    assert counts["finished"] + counts["aborted"] == 150
    assert counts["same"] > 15 and not counts["different"] and not counts["leaked pages"]
    assert counts["aborted"] and counts["interrupts"] and counts["preemptions"]
    assert report.device_peak <= report.device_allowed
