"""Long input is truncated inside its frame, or refused before any costly work."""

import random
import sys

import pytest

from jaxllm.engine.text import prompts
from jaxllm.entrypoints.chat.probe import Probe
from jaxllm.entrypoints.chat.renderer import Renderer
from jaxllm.sampling_params import StructuredOutputsParams
from tests.entrypoints.support import rendered
from tests.support import greedy, run

PLAIN = "{% for m in messages %}[{{ m.role }}:{{ m.content }}]{% endfor %}"
SYSTEM = {"role": "system", "content": "Be brief."}
NUMBERS = " ".join(map(str, range(300)))


def user(text):
    return {"role": "user", "content": text}


@pytest.fixture
def read(llm, monkeypatch):
    """Lists the length of each text that the tokenizer reads, with a small window for long ones."""
    kind, lengths = type(llm.get_tokenizer()), []
    encode = kind._encode_plus

    def counting(self, text, *args, **options):
        lengths.extend(map(len, [text] if isinstance(text, str) else text))
        return encode(self, text, *args, **options)

    monkeypatch.setattr(kind, "_encode_plus", counting)
    monkeypatch.setattr(prompts, "_LONG_TEXT", 256)
    monkeypatch.setattr(prompts, "_TOKENS_AT_A_CUT", 32)
    return lengths


@pytest.mark.parametrize("side", ["left", "right"])
def test_truncating_a_conversation_keeps_its_frame(smol, side):
    options = {"tokenization_kwargs": {"truncate_prompt_tokens": 40, "truncation_side": side}}
    [output] = smol.chat([SYSTEM, user(NUMBERS)], greedy(1), False, **options)
    before = "<|im_start|>system\nBe brief.<|im_end|>\n<|im_start|>user\n"
    after = "<|im_end|>\n<|im_start|>assistant\n"
    prompt = smol.get_tokenizer().decode(output.prompt_token_ids)
    assert prompt.startswith(before) and prompt.endswith(after)
    text = prompt[len(before) : -len(after)]
    assert NUMBERS.endswith(text) if side == "left" else NUMBERS.startswith(text)
    assert 38 <= len(output.prompt_token_ids) <= 40


def test_truncation_drops_old_turns_and_refuses_to_cut_the_frame(llm, smol):
    messages = [SYSTEM, user("Old"), {"role": "assistant", "content": "Older"}, user(NUMBERS)]
    prompt = rendered(llm, messages, PLAIN, {"truncate_prompt_tokens": 20})
    assert prompt.startswith("[system:Be brief.][user:") and prompt.endswith("298 299]")
    assert "Old" not in prompt and "assistant" not in prompt
    with pytest.raises(ValueError, match="leaves no room for any text"):
        smol.chat(messages, greedy(1, truncate_prompt_tokens=10), False)


@pytest.mark.parametrize("side", ["left", "right"])
def test_truncating_from_a_window_equals_truncating_the_whole(llm, read, side):
    rng = random.Random(0)
    pieces = [
        "the",
        " ",
        "  ",
        "\n",
        "'s",
        "1987",
        "é",
        "日本語",
        "🙂",
        "...",
        "<|endoftext|>",
        " a",
    ]
    texts = ["".join(rng.choices(pieces, k=rng.randint(2000, 3000))) for _ in range(12)]
    keeps = [rng.randint(1, 24) for _ in texts]
    params = [greedy(1, truncate_prompt_tokens=keep) for keep in keeps]
    outputs = run(llm, texts, params, tokenization_kwargs={"truncation_side": side})
    assert max(read) <= 1024
    for text, keep, output in zip(texts, keeps, outputs, strict=True):
        ids = llm.get_tokenizer().backend_tokenizer.encode(text).ids
        assert output.prompt_token_ids == (ids[-keep:] if side == "left" else ids[:keep])


@pytest.mark.parametrize("keep", [None, 30, 10**6])
def test_a_huge_conversation_is_never_tokenised_whole(llm, read, keep):
    messages, params = [user("orbit " * 50_000)], greedy(1, truncate_prompt_tokens=keep)
    [output] = llm.chat(messages, params, False, chat_template=PLAIN, on_error="skip")
    assert output.error is None if keep == 30 else "maximum context length" in output.error
    assert sum(read) < 30_000


def test_a_long_prompt_is_refused_before_later_ones_are_read_or_a_grammar_is_compiled(
    llm, read, monkeypatch
):
    monkeypatch.setattr(prompts, "_LONG_TEXT", 2**18)
    monkeypatch.setattr(llm._core.input_processor.generation, "rules_builder", None)
    params = greedy(1, structured_outputs=StructuredOutputsParams(regex="a+"))
    with pytest.raises(ValueError, match=r"index 1: .*maximum context length"):
        run(llm, ["a", *["orbit " * 25_000] * 60], params)
    assert len(read) <= 3


def test_more_messages_than_tokens_are_refused_before_the_template_runs(llm):
    with pytest.raises(ValueError, match="maximum context length is 1024"):
        rendered(llm, [user("a")] * 1025, "{{ raise_exception('It ran.') }}")


def test_the_work_grows_in_proportion_to_the_turns(llm):
    options = {"add_generation_prompt": True, "continue_final_message": False, "tools": None}

    def calls(turns):
        renderer, events = Renderer(llm.get_tokenizer(), PLAIN, 10**6, "auto", None), []
        cuts = iter([prompts.Tokenization()])
        sys.setprofile(lambda *_: events.append(None))
        try:
            found = renderer.render([user("a")] * turns, options, cuts, needs_tools=False)
        finally:
            sys.setprofile(None)
        assert found == ["[user:a]" * turns]
        return len(events)

    calls(1)
    assert calls(800) < 4.1 * calls(200)

    class Unsearchable(str):  # A search for each text costs their square, and makes no call.
        __contains__ = find = index = count = None

    probe = Probe([{"role": "user", "content": ["a", "b"]}], options)
    assert len(probe.missing_from(Unsearchable(probe.turns[0]["content"][1]))) == 1
