"""Where an output ends, and how it is reported in each output kind."""

import random

import pytest

from jaxllm import SamplingParams
from jaxllm.engine.text.stop_strings import find_stops
from jaxllm.sampling_params import RequestOutputKind as Kind
from tests.support import COUNT, COUNT_IDS, COUNT_TEXT, drain, greedy, run


def stream(llm, params, prompt=COUNT):
    llm.llm_engine.add_request("streamed", prompt, params)
    outputs = drain(llm.llm_engine)
    assert [output.finished for output in outputs] == [False] * (len(outputs) - 1) + [True]
    return outputs


def pieces(llm, params):
    return [output.outputs[0] for output in stream(llm, params)]


@pytest.mark.parametrize("kind", Kind)
@pytest.mark.parametrize(
    ("options", "text", "tokens", "stop_reason"),
    [
        ({"stop": ["iv"]}, " four, f", 3, "iv"),
        ({"stop": [", si"]}, " four, five", 5, ", si"),
        ({"stop": " four"}, "", 1, " four"),
        ({"stop": ["five", "iv"]}, " four, f", 3, "iv"),
        ({"stop": ["ve", "five"]}, " four, fi", 3, "ve"),
        ({"stop": ["five", "ve"]}, " four, ", 3, "five"),
        ({"stop": ["iv"], "include_stop_str_in_output": True}, " four, fiv", 3, "iv"),
        ({"stop": ["seven,"]}, " four, five, six, ", 8, "seven,"),
        ({"stop": ["three", ", four"]}, COUNT_TEXT, 8, None),
        ({"stop_token_ids": [1936]}, " four,", 3, 1936),
        ({"stop_token_ids": [1936], "ignore_eos": True}, " four,", 3, 1936),
        ({"stop_token_ids": [1936], "include_stop_str_in_output": True}, " four, five", 3, 1936),
        ({"stop_token_ids": [1936], "detokenize": False}, "", 3, 1936),
    ],
)
def test_every_output_kind_ends_at_the_first_stop(llm, kind, options, text, tokens, stop_reason):
    seen = pieces(llm, greedy(8, output_kind=kind, **options))
    parts = seen if kind is Kind.DELTA else seen[-1:]
    assert "".join(part.text for part in parts) == text
    assert [token for part in parts for token in part.token_ids] == COUNT_IDS[:tokens]
    reason = "length" if stop_reason is None else "stop"
    assert (seen[-1].finish_reason, seen[-1].stop_reason) == (reason, stop_reason)
    assert not any(part.finished() for part in seen[:-1])
    if kind is Kind.CUMULATIVE:
        assert all(text.startswith(part.text) for part in seen)


@pytest.mark.usefixtures("no_drafts")
def test_text_withheld_for_a_stop_string_is_released_at_the_limit(llm):
    seen = pieces(llm, greedy(3, stop=["zzzz"], output_kind=Kind.DELTA))
    assert [part.text for part in seen] == [" f", "o", "ur, five"]


@pytest.mark.parametrize(
    ("options", "texts"),
    [
        ({}, [" four", " four,", " four, five", " four, five,"]),
        ({"output_kind": Kind.DELTA}, [" four", ",", " five", ","]),
        ({"output_kind": Kind.DELTA, "stream_interval": 2}, [" four", ", five", ","]),
        ({"output_kind": Kind.FINAL_ONLY}, [" four, five,"]),
    ],
)
@pytest.mark.usefixtures("no_drafts")
def test_what_each_step_reports(llm, options, texts):
    assert [part.text for part in pieces(llm, greedy(4, **options))] == texts


def test_a_stop_id_on_the_last_permitted_token_beats_length(llm):
    [output] = run(llm, COUNT, greedy(3, stop_token_ids=[1936]))
    assert output.outputs[0].finish_reason == "stop"


@pytest.mark.parametrize("max_tokens", [None, 7, 10**30])
def test_the_context_ends_an_output(tiny, max_tokens):
    [output] = run(tiny, [5] * 250, greedy(max_tokens, ignore_eos=True))
    assert (len(output.outputs[0].token_ids), output.outputs[0].finish_reason) == (6, "length")


def test_eos_stops_unless_it_is_ignored(smol):
    question = [{"role": "user", "content": "What is the capital of France?"}]

    def answer(max_tokens, **options):
        return smol.chat(question, greedy(max_tokens, **options), use_tqdm=False)[0].outputs[0]

    plain = answer(40)
    assert (plain.token_ids[-1], plain.finish_reason, plain.stop_reason) == (2, "stop", None)
    assert "Paris" in plain.text and "<|" not in plain.text
    shown = {"skip_special_tokens": False}
    assert answer(40, **shown).text == plain.text
    assert answer(40, include_stop_str_in_output=True).text == plain.text
    assert answer(40, include_stop_str_in_output=True, **shown).text == plain.text + "<|im_end|>"
    longer = answer(len(plain.token_ids) + 2, ignore_eos=True)
    assert answer(40, ignore_eos=True, stop="<|im_end|>").token_ids == plain.token_ids
    assert (longer.token_ids[:-2], longer.finish_reason) == (plain.token_ids, "length")


@pytest.mark.parametrize("kind", Kind)
def test_seeded_samples_differ_and_all_finish(llm, kind):
    options = {"seed": 5, "temperature": 1, "stop": ["."]}
    outputs = stream(llm, SamplingParams(n=4, output_kind=kind, **options), "Hello")
    texts, ends = [""] * 4, []
    for output in outputs if kind is Kind.DELTA else outputs[-1:]:
        for sample in output.outputs:
            texts[sample.index] += sample.text
            ends += [sample.index] * sample.finished()
    assert sorted(ends) == [0, 1, 2, 3]
    assert len(set(texts)) > 1
    assert texts[0] == run(llm, "Hello", SamplingParams(**options))[0].outputs[0].text


def test_a_stop_string_may_hold_a_special_token_that_the_text_skips(smol):
    [first] = run(smol, "Hello", greedy(4, stop=["<|im_start|>"], logit_bias={1: 100}))
    [sample] = first.outputs
    assert (sample.token_ids, sample.text, sample.stop_reason) == ([1], "", "<|im_start|>")
    [second] = run(smol, "Hello", greedy(4, stop=["<|im_start|>" * 2], logit_bias={1: 100}))
    assert (second.outputs[0].token_ids, second.outputs[0].finish_reason) == ([1, 1], "stop")


def test_stop_strings_match_across_skipped_tokens_as_they_would_in_the_whole_text():
    rng = random.Random(0)
    for _ in range(2000):
        pieces = rng.choices(["a", "b", "ab", "<s>"], k=8)
        stop = "".join(rng.choices(["a", "b", "<s>"], k=2)) + "<s>" * rng.randint(0, 1)
        text, whole, skipped = "", "", ()
        for piece in pieces:
            searched, special, whole = len(text), piece * (piece == "<s>"), whole + piece
            skipped += ((len(text), special),) if special else ()
            text += "" if special else piece
            found = find_stops(text, searched, [stop], skipped, special)
            assert bool(found) == (stop in whole or stop in text)
            if found:
                if stop not in text:
                    assert text[: found[0][0]] == whole[: whole.index(stop)].replace("<s>", "")
                break
