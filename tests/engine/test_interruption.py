"""Ctrl-C, wherever it lands."""

import itertools

import pytest

from jaxllm.engine.completion import Request, Sample
from jaxllm.engine.progress import Progress
from jaxllm.engine.tokenizer import Detokenizer
from jaxllm.runner.runner import Runner
from jaxllm.sampling_params import RequestOutputKind
from jaxllm.scheduler.batch import Batch
from jaxllm.scheduler.scheduler import Scheduler
from tests.support import COUNT, COUNT_IDS, COUNT_TEXT, assert_idle, drain, greedy, run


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
        (Batch, "admit"),
        (Batch, "commit"),
        (Runner, "submit"),
        (Sample, "append"),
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
        (Runner, "submit", 2),
        (Detokenizer, "step", 3),
        (Detokenizer, "step", 5),  # On the last token, as are the rest.
        (Sample, "append", 5),
        (Scheduler, "remove", 2),
        (Request, "outputs", 6),
    ],
    ids=lambda place: f"{place[1]}-{place[2]}",
)
@pytest.mark.parametrize("kind", [RequestOutputKind.CUMULATIVE, RequestOutputKind.DELTA])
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


def test_an_interrupted_generate_spares_the_requests_of_the_engine(llm, interrupt):
    llm.llm_engine.add_request("other", COUNT, greedy(8))
    interrupt(Detokenizer, "step", 5)
    with pytest.raises(KeyboardInterrupt):
        run(llm, "Chapter 1", greedy(200))
    assert drain(llm.llm_engine)[-1].outputs[0].text == COUNT_TEXT
