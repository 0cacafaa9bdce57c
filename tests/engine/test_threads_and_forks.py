"""Calls that another thread pauses, and processes that are forked."""

import multiprocessing
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from jaxllm.sampling_params import BeamSearchParams
from tests.support import greedy, run, token_ids

PROMPTS = [[1, 2], [3], [4, 5, 6]]
CALLS = {
    "generate": lambda llm: token_ids(run(llm, PROMPTS, greedy(40))),
    "stream": lambda llm: sorted(
        token_ids(o for o in llm.stream(PROMPTS, greedy(40)) if o.finished)
    ),
    "beams": lambda llm: [
        o.sequences[0].tokens for o in llm.beam_search(PROMPTS, BeamSearchParams(2, 9))
    ],
}


@pytest.mark.parametrize(
    ("call", "level"), [("generate", 0), ("stream", 1), ("beams", 1), ("generate", 2)]
)
def test_a_running_call_waits_while_another_thread_has_the_engine_asleep(
    tiny, monkeypatch, call, level
):
    expected, model, core = CALLS[call](tiny), tiny.model, tiny._core
    running, step = threading.Event(), core.loop.step
    monkeypatch.setattr(core.loop, "step", lambda: (running.set(), time.sleep(0.005), step()))
    with ThreadPoolExecutor(1) as pool:
        result = pool.submit(CALLS[call], tiny)
        assert running.wait(60)
        tiny.sleep(level, mode="keep")
        time.sleep(0.05)
        waited = not result.done()
        tiny.wake_up()
        time.sleep(0.05)
        tiny.update_weights(model)
        assert result.result(60) == expected and waited


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_fork_gets_an_error_that_names_spawn(tiny, dummy):
    expected, context = token_ids(run(tiny, [1], greedy(2))), multiprocessing.get_context("fork")
    messages = context.SimpleQueue()

    def child():
        for attempt in lambda: run(tiny, [1], greedy(2)), dummy:
            with pytest.raises(RuntimeError) as caught:
                attempt()
            messages.put(str(caught.value))

    process = context.Process(target=child, daemon=True)
    process.start()
    process.join(60)
    assert process.exitcode == 0 and "spawn" in messages.get() and "spawn" in messages.get()
    assert token_ids(run(tiny, [1], greedy(2))) == expected
