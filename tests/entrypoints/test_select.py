"""Labels, perplexity and tables, against transformers."""

import functools
import json
import logging
import math
import pickle
import random

import numpy as np
import pytest
from scipy.special import softmax

from jaxllm import Outputs, SamplingParams, SelectionParams
from jaxllm.engine.text.continuations import Continuations
from jaxllm.sampling_params import BeamSearchParams, StructuredOutputsParams
from tests.support import GPT2, SMOL, assert_idle, random_prompts, reference_logprobs, run

REVIEWS = ["I loved every minute of it.", "Dull, long and badly acted."]
LABELS = ["positive", "negative", "neither good nor bad"]


@pytest.fixture(scope="module")
def reference():
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(SMOL, dtype="float32")


def logprob_after(reference, tokenizer, context, whole):
    """Sums the logprobs of the tokens of `whole` that follow those of `context`."""
    ids, start = tokenizer.encode(whole), len(tokenizer.encode(context))
    rows = reference_logprobs(reference, ids)[start - 1 : -1]
    return rows[np.arange(len(rows)), ids[start:]].sum()


@pytest.mark.parametrize("space", ["prompt", "label"])
def test_whole_labels_are_scored_as_the_tokenizer_spells_them(smol, reference, space):
    contexts, tokenizer = [f"Review: {text}\nSentiment:" for text in REVIEWS], smol.get_tokenizer()
    prompts = [text + " " * (space == "prompt") for text in contexts]
    labels = [" " * (space == "label") + label for label in [*LABELS, "3"]]
    found = smol.select(prompts, labels, use_tqdm=False)
    expected = [
        [logprob_after(reference, tokenizer, text, f"{text} {label.strip()}") for label in labels]
        for text in contexts
    ]
    np.testing.assert_allclose(found.logprobs, expected, atol=2e-3)
    np.testing.assert_allclose(found.probs, softmax(expected, axis=1), atol=1e-3)
    assert found.best == [labels[n] for n in np.argmax(expected, axis=1)]
    assert_idle(smol)


def test_conversations_with_labels_of_their_own(smol, reference):
    tokenizer = smol.get_tokenizer()
    chats = [[{"role": "user", "content": q}] for q in ("Capital of France?", "Is ice hot?")]
    labels = [["Paris", "Rome", "New York"], ["Yes", "No"]]
    found = smol.select(chats, labels, use_tqdm=False)
    for chat, own, output in zip(chats, labels, found, strict=True):
        text = tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
        expected = [logprob_after(reference, tokenizer, text, text + label) for label in own]
        np.testing.assert_allclose(output.logprobs, expected, atol=2e-3)
    assert (found.probs[1, 2], found.logprobs[1, 2]) == (0, -math.inf)
    [one] = smol.select(chats[1], labels[1], use_tqdm=False)
    np.testing.assert_allclose(one.probs, found[1].probs, atol=1e-4)


def test_a_label_does_not_take_the_probability_of_one_that_goes_on_from_it(smol):
    [output] = smol.select("6, 7, 8, 9, ", ["1", "10", "100", "2"], use_tqdm=False)
    one, ten, hundred, two = np.exp(output.logprobs)
    assert one > ten and output.label == "10"
    expected = np.array([one - ten, ten - hundred, hundred, two]) / (one + two)
    np.testing.assert_allclose(output.probs, expected, atol=1e-9)


def test_each_context_is_read_once(smol, monkeypatch):
    runner, counts = smol._core.model_runner, []
    execute = runner.execute_model
    monkeypatch.setattr(runner, "execute_model", lambda s: counts.append(len(s.rows)) or execute(s))
    tokenizer, prompts = smol.get_tokenizer(), random_prompts([43, 59], seed=8)
    words = [tokenizer.decode(n) for n in range(1000, 1400)]
    words = [word for word in words if word[0] == " " and word[1:].isalpha()][:140]
    smol.select(prompts, words[:128], use_tqdm=False)
    assert sum(counts) == 43 + 59
    counts.clear()
    smol.reset_prefix_cache()
    found = smol.select(prompts, [*words, " very good", " not at all"], use_tqdm=False)
    assert sum(counts) == 43 + 59 + 2 * (1 + 2 + 3)  # Each further sequence has the last token too.
    pairs = [(prompts[0], tokenizer.encode(word)) for word in words[126:130]]
    expected = [each.logprob for each in smol.loglikelihood(pairs, use_tqdm=False)]
    np.testing.assert_allclose(found.logprobs[0, 126:130], expected, atol=1e-3)


def test_bad_rows_are_skipped_or_named_and_a_stream_takes_labels(smol):
    prompts, labels = ["A ", None, "B ", "C " * 600], [["x", "y"], ["x", "y"], [], ["x", "y"]]
    found = smol.select(prompts, labels, on_error="skip", use_tqdm=False)
    assert [bool(each.error) for each in found] == [False, True, True, True]
    assert np.isnan(found.probs[1:]).all() and found.best[1:] == [None] * 3
    assert "labels must be a list" in found[2].error
    [streamed] = smol.stream(iter(prompts[:1]), SelectionParams(labels[0]))
    assert streamed.probs == pytest.approx(found[0].probs, abs=1e-4)
    cut = {"truncate_prompt_tokens": -1}
    [long] = smol.select(prompts[3], LABELS, tokenization_kwargs=cut, use_tqdm=False)
    assert 500 < len(long.prompt_token_ids) < 510
    for bad, message in [("yes", "list of one or more"), (["a", "a"], "once"), ([1], "strings")]:
        with pytest.raises(ValueError, match=message):
            smol.select("A ", bad)
    with pytest.raises(ValueError, match="each of the 1 prompts"):
        smol.select("A ", labels)
    with pytest.raises(ValueError, match="maximum context length"):
        smol.select([[1] * 511], ["neither good nor bad"])


def test_a_label_without_a_space_after_a_word_is_warned_of(smol, caplog):
    with caplog.at_level(logging.WARNING):
        smol.select(["It was ", "It was"], ["good", "bad"], use_tqdm=False)
        assert not caplog.text
        smol.select("It was", ["good", "bad"], use_tqdm=False)
    assert "It wasgood" in caplog.text


@pytest.mark.parametrize(("window", "stride"), [(None, None), (40, 40), (33, 7)])
def test_the_perplexity_of_a_text_longer_than_the_context(paired, window, stride):
    llm, model = paired
    texts = random_prompts([300, 20], seed=6)
    outputs = llm.perplexity(texts, window=window, stride=stride, use_tqdm=False)
    window, stride = window or 128, stride or 64
    for ids, output in zip(texts, outputs, strict=True):
        expected = []
        while (done := len(expected)) < len(ids) - 1:
            stop = min(done + stride if done else window, len(ids) - 1)
            rows = reference_logprobs(model, ids[max(stop - window, 0) : stop])[done - stop :]
            expected += rows[np.arange(len(rows)), ids[done + 1 : stop + 1]].tolist()
        np.testing.assert_allclose(output.token_logprobs, expected, atol=3e-4)
        assert output.perplexity == pytest.approx(np.exp(-np.mean(expected)), rel=1e-4)
    with pytest.raises(ValueError, match="stride must be an integer from 1 to 128"):
        llm.perplexity(texts, stride=129)


def test_every_token_of_a_text_counts_in_its_perplexity(smol, reference):
    tokenizer = smol.get_tokenizer()
    [output] = smol.perplexity(REVIEWS[0], use_tqdm=False)
    bos = tokenizer.bos_token
    assert output.token_ids == tokenizer.encode(REVIEWS[0])
    expected = logprob_after(reference, tokenizer, bos, bos + REVIEWS[0])
    assert output.logprob == pytest.approx(expected, abs=2e-3)
    ids = [tokenizer.bos_token_id, *output.token_ids]
    forms = [np.str_(REVIEWS[0]), np.array(ids), {"prompt_token_ids": ids}, "", ids[:1]]
    *same, empty, short = smol.perplexity(forms, on_error="skip", use_tqdm=False)
    assert [each.token_ids for each in same] == [output.token_ids] * 3
    assert (empty.error, short.error) == tuple(
        f"Text at index {n}: It has nothing to score." for n in (3, 4)
    )


def test_a_constrained_output_offers_its_object_and_its_columns(smol):
    from pydantic import BaseModel

    class Verdict(BaseModel):
        good: bool
        stars: int

    kinds = [{"json": Verdict}, {"json": Verdict.model_json_schema()}, {"choice": ["a b", "c"]}]
    params = [
        SamplingParams(
            temperature=0, max_tokens=24, structured_outputs=StructuredOutputsParams(**k)
        )
        for k in kinds
    ]
    outputs = run(smol, REVIEWS[:1] * 4, [*params, SamplingParams(max_tokens=2, n=2, seed=0)])
    typed, plain, choice, free = (each.outputs[0] for each in outputs)
    assert typed.parsed == Verdict.model_validate_json(typed.text)
    assert plain.parsed == json.loads(plain.text)
    assert (choice.parsed, free.parsed) == (choice.text, None)
    assert pickle.loads(pickle.dumps(outputs))[0].outputs[0].parsed == typed.parsed.model_dump()
    frame, table = outputs.to_pandas(), outputs.to_arrow()
    assert [*frame.columns] == table.column_names
    assert table["prompt_index"].to_pylist() == [0, 1, 2, 3, 3]
    assert table["parsed.stars"].to_pylist() == [
        typed.parsed.stars,
        plain.parsed["stars"],
        *[None] * 3,
    ]
    assert frame["text"].tolist() == [s.text for each in outputs for s in each.outputs]


def test_tables_and_matrices_of_other_outputs(smol):
    prompts = [f"{text} " for text in REVIEWS]
    selected = smol.select([*prompts, "half \ud83d"], LABELS, on_error="skip", use_tqdm=False)
    frame = selected.to_pandas()
    np.testing.assert_array_equal(frame[[f"prob_{label}" for label in LABELS]], selected.probs)
    assert frame["error"].notna().tolist() == [False, False, True]
    embedded = smol.embed([*REVIEWS, None], on_error="skip", use_tqdm=False)
    assert embedded.embeddings.shape == (3, 576) and np.isnan(embedded.embeddings[2]).all()
    assert embedded.to_arrow()["embedding"][1].as_py() == embedded[1].outputs.embedding
    assert embedded.to_arrow()["embedding"][2].as_py() is None
    assert selected.to_arrow()["prompt"][2].as_py() == "half \\ud83d"
    reading = SamplingParams(max_tokens=0, prompt_hidden_states=[(1, "mlp")])
    states = run(smol, REVIEWS, reading)
    column = Outputs(states[1:]).to_arrow()["state_1_mlp"].to_pylist()
    np.testing.assert_array_equal(column, [states[1].prompt_hidden_states[1, "mlp"]])
    beams = smol.beam_search(REVIEWS, BeamSearchParams(2, 1)).to_pandas()
    assert beams[["prompt_index", "sample"]].values.tolist() == [[0, 0], [0, 1], [1, 0], [1, 1]]
    scores = smol.perplexity(REVIEWS, use_tqdm=False)
    assert scores.to_pandas()["perplexity"].tolist() == [each.perplexity for each in scores]
    assert Outputs().to_pandas().empty
    with pytest.raises(AttributeError, match=r"outputs of embed\(\), not SelectionOutput"):
        _ = selected.embeddings


def test_tools_for_each_conversation(smol):
    def tool(name):
        parameters = {"type": "object", "properties": {}, "additionalProperties": False}
        return {"type": "function", "function": {"name": name, "parameters": parameters}}

    chats, params = (
        [[{"role": "user", "content": "Go."}]] * 3,
        SamplingParams(max_tokens=30, seed=0),
    )
    options = {"tool_choice": "required", "parallel_tool_calls": False, "use_tqdm": False}
    tools = [[tool("start")], [tool("stop")], None]
    *called, failed = smol.chat(chats, params, tools=tools, on_error="skip", **options)
    names = [each.outputs[0].tool_calls[0]["function"]["name"] for each in called]
    assert names == ["start", "stop"] and "Conversation at index 2" in failed.error
    with pytest.raises(ValueError, match="each of the 3 conversations"):
        smol.chat(chats, params, tools=tools[:2])


@pytest.mark.parametrize("name", [SMOL, GPT2, "sentence-transformers/all-MiniLM-L6-v2"])
def test_a_label_gets_the_tokens_of_the_whole_text(name):
    from transformers import AutoTokenizer

    tokenizer, rng = AutoTokenizer.from_pretrained(name), random.Random(0)
    pieces = [" ", "  ", "\n", ":", "'", ".", "12", "345", "un", "believ", " able", "é", "猫", "A"]
    pieces = pieces if "Mini" not in name else [" un", " able", ":", " 12", " ."]
    spell, continuations = (
        functools.partial(tokenizer.encode, add_special_tokens=False),
        Continuations(tokenizer),
    )
    for _ in range(500):
        text, *labels = ("".join(rng.choices(pieces, k=k)) for k in (12, 1, 2))
        ids = spell("So" + text)
        kept, spellings = continuations.spelled(np.array(ids), tuple(labels))
        assert [ids[:kept] + each for each in spellings] == [spell("So" + text + s) for s in labels]
