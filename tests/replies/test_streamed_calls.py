"""A stream has each call as soon as it is whole, and none that the finished reply lacks."""

import itertools

import pytest

from jaxllm import CompletionOutput, SamplingParams
from jaxllm.entrypoints.replies import reader
from jaxllm.entrypoints.replies.conventions import Conventions
from tests.replies.support import CALLS, FAMILIES, ONE_CALL, TOOLS, USER, called
from tests.support import slow_case

QUICK = "qwen3", "llama3"
CALLERS = [name for name in FAMILIES if name != "plain"]
# Each of these may spoil the call that it follows.
SPOILERS = "", "x", "}", ', "a": 1}', '"', " ]", "\n<", "\n</tool_call", ", {"


def reading(llm):
    """Returns a function that reads the pieces of a text, and gives the calls of each."""
    replies = Conventions(llm.llm_engine, None).replies(TOOLS, None, True)
    [output] = llm.chat(USER, SamplingParams(max_tokens=1), use_tqdm=False, tools=TOOLS)

    def read(pieces, reason="stop"):
        own = replies.reader(SamplingParams(), output)
        samples = [CompletionOutput(0, piece, []) for piece in pieces]
        samples.append(CompletionOutput(0, "", [], finish_reason=reason))
        return [own.read(sample).tool_calls for sample in samples]

    return read


@pytest.mark.parametrize("name", [name for name in CALLERS if name not in ONE_CALL])
def test_the_first_call_comes_before_the_second_is_written(family, name):
    read, text = reading(family(name)), FAMILIES[name].thought + FAMILIES[name].calls
    found = read([*text])
    at = next(at for at, calls in enumerate(found) if calls)
    assert text.index("3") < at < text.index("now") and called(found[at]) == CALLS[:1]
    assert [*itertools.chain(*found)] == [*itertools.chain(*read([text]))]  # The ids too.


@pytest.mark.parametrize("name", [n if n in QUICK else slow_case(n) for n in CALLERS])
def test_nothing_that_follows_withdraws_a_call(family, name):
    llm, words = family(name), FAMILIES[name]
    read, text = reading(llm), words.thought + words.calls
    replies = Conventions(llm.llm_engine, None).replies(TOOLS, None, True)
    [output] = llm.chat(USER, SamplingParams(max_tokens=1), use_tqdm=False, tools=TOOLS)
    for at in range(text.index("days"), len(text) + 1):
        for spoiler in SPOILERS:
            whole = CompletionOutput(0, text[:at] + spoiler, [], finish_reason="length")
            wanted = replies.reader(SamplingParams(), output).read(whole).tool_calls
            found = read([text[:at], *spoiler], "length")
            assert [call for calls in found for call in calls] == wanted, whole.text


def test_a_long_argument_is_not_read_again_for_each_token(family, monkeypatch):
    sizes, usual = [], reader.read_calls
    monkeypatch.setattr(
        reader, "read_calls", lambda text, *a, **k: sizes.append(len(text)) or usual(text, *a, **k)
    )
    text = FAMILIES["qwen3"].calls.replace("Paulo", "a" * 100_000)
    found = reading(family("qwen3"))([text[at : at + 20] for at in range(0, len(text), 20)])
    assert sum(map(len, found)) == 2 and sum(sizes) < 30 * len(text)
