"""Closing and dropping engines, and sharing one among threads."""

import gc
import signal
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest

from benchmarks.soak import device_bytes
from jaxllm import LLM, SamplingParams
from jaxllm.runner.model_runner import ModelRunner
from tests.support import COUNT, COUNT_TEXT, GPT2, SMOL, greedy, random_prompts, run, token_ids

BUSY = SamplingParams(max_tokens=30, logprobs=1, repetition_penalty=1.1, ignore_eos=True)


@pytest.fixture
def baseline():
    gc.collect()
    yield device_bytes()
    gc.enable()


def working(llm):
    """It leaves the collector off, so that only reference counts free anything."""
    llm.enqueue(random_prompts([9] * 12), BUSY)
    for _ in range(4):
        llm.llm_engine.step()
    gc.collect()
    gc.disable()
    return llm


def test_dropping_closing_and_leaving_a_block_each_free_everything(dummy, baseline):
    llm = working(dummy(enable_lora=True))
    assert device_bytes() > baseline
    del llm
    assert device_bytes() == baseline
    with working(dummy()) as llm:
        stream = llm.stream(random_prompts([3, 4]), BUSY)
        next(stream)
    assert device_bytes() == baseline
    llm.close()
    assert not llm.llm_engine.has_unfinished_requests()
    uses = lambda: list(stream), lambda: run(llm, [[1]], BUSY), lambda: llm.model
    for use in *uses, llm.wake_up, llm.wait_for_completion:
        with pytest.raises(RuntimeError, match="closed"):
            use()


def test_a_traceback_does_not_keep_a_closed_engine_on_the_device(dummy, baseline, monkeypatch):
    def interrupted(*args):
        raise KeyboardInterrupt

    llm = working(dummy())
    monkeypatch.setattr(ModelRunner, "_draw", interrupted)
    with pytest.raises(KeyboardInterrupt) as kept:
        llm.wait_for_completion(use_tqdm=False)
    llm.close()
    assert kept.tb and device_bytes() == baseline


def test_a_stream_and_a_lent_model_outlive_their_llm(dummy):
    llm, prompts = dummy(), random_prompts([5])
    [expected], stream, model = (
        token_ids(run(llm, prompts, greedy(3))),
        llm.stream(prompts, greedy(3)),
        llm.model,
    )
    del llm
    assert token_ids(list(stream))[-1] == expected
    del stream
    assert model(prompts[0])[-1].argmax() == expected[0]


@pytest.mark.slow
def test_real_engines_come_and_go_and_two_do_not_interfere(baseline):
    def start(name):
        return LLM(
            name, dtype="float32", max_num_seqs=8, max_model_len=64, max_num_batched_tokens=8
        )

    texts = {}
    for name in GPT2, SMOL, GPT2:
        texts[name] = run(start(name), COUNT, greedy(8))[0].outputs[0].text
        gc.collect()
        assert device_bytes() == baseline
    streams = [start(name).stream(COUNT, greedy(8)) for name in texts]
    *_, last = zip(*streams, strict=True)
    assert [output.outputs[0].text for output in last] == [COUNT_TEXT, texts[SMOL]]


def test_two_engines_take_turns_and_one_may_close(dummy, tiny):
    other, prompts = dummy(seed=1), random_prompts([20])
    expected = [token_ids(run(llm, prompts, greedy(6))) for llm in (tiny, other)]
    *_, last = zip(*(llm.stream(prompts, greedy(6)) for llm in (tiny, other)), strict=True)
    assert [token_ids([output]) for output in last] == expected != expected[::-1]
    other.close()
    assert token_ids(run(tiny, prompts, greedy(6))) == expected[0]


def test_threads_share_an_engine(llm):
    def work(number):
        prompt = COUNT + " four," * (number % 2)
        if number % 4 == 3:
            llm.reset_prefix_cache(reset_running_requests=True)
            next(llm.stream(prompt, greedy(50)))  # Dropped unfinished.
            return [list(llm.stream(prompt, greedy(4)))[-1].outputs[0].text]
        llm.loglikelihood(
            [(prompt, " five")], use_tqdm=False, tokenization_kwargs={"truncate_prompt_tokens": 4}
        )
        return [output.outputs[0].text for output in run(llm, [prompt] * 3, greedy(4))]

    with ThreadPoolExecutor(4) as pool:
        for number, texts in enumerate(pool.map(work, range(12))):
            assert texts == [" five, six," if number % 2 else " four, five,"] * (
                1 if number % 4 == 3 else 3
            )


def test_closing_stops_another_threads_call(dummy):
    llm, begun = dummy(), threading.Event()

    def endless():
        while True:
            begun.set()
            yield [1, 2, 3]

    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(lambda: all(llm.stream(endless(), greedy(5))))
        begun.wait()
        llm.close()
        with pytest.raises(RuntimeError, match="closed"):
            future.result()


def test_a_signal_handler_may_close_it_during_a_step(dummy, baseline, monkeypatch):
    llm, draw = dummy(), ModelRunner._draw

    def signalled(*args):
        signal.raise_signal(signal.SIGUSR1)
        return draw(*args)

    monkeypatch.setattr(ModelRunner, "_draw", signalled)
    usual = signal.signal(signal.SIGUSR1, lambda *_: llm.close())
    try:
        with pytest.raises(RuntimeError, match="closed"):
            run(llm, [[1, 2]], greedy(5))
    finally:
        signal.signal(signal.SIGUSR1, usual)
    assert device_bytes() == baseline


@pytest.mark.parametrize("closes", [True, False])
def test_a_logits_processor_goes_with_its_engine(dummy, closes):
    def processor(history, logits):
        return logits.at[7].add(100)

    llm, alive = dummy(), weakref.ref(processor)
    assert token_ids(run(llm, [1], greedy(2, logits_processors=[processor]))) == [[7, 7]]
    del processor
    if closes:
        llm.close()
    else:
        del llm
    gc.collect()
    assert alive() is None
