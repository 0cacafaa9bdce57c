import pytest

from jaxllm import SamplingParams
from jaxllm.sampling_params import StructuredOutputsParams
from tests.replies.support import FAMILIES, TOOLS, USER, scripted
from tests.support import run

# A family's parser, what its model writes to begin thinking, and what ends that.
MARKERS = {
    "qwen3": ("qwen3", "<think>", "</think>"),
    "deepseek": ("deepseek_r1", "", "</think>"),
    "gemma4": ("gemma4", "<|channel>thought\n", "<channel|>"),
    "ministral3": ("mistral", "[THINK]", "[/THINK]"),
    "gpt-oss": (
        "openai_gptoss",
        "<|channel|>analysis<|message|>",
        "<|end|><|start|>assistant<|channel|>final<|message|>",
    ),
}


def reply(llm, text, tools=None, **sampling):
    params = SamplingParams(temperature=0, logits_processors=[scripted(llm, text)], **sampling)
    options = {"tools": tools, "tool_choice": "required"} if tools else {}
    return llm.chat(USER, params, use_tqdm=False, **options)[0].outputs[0]


@pytest.mark.parametrize("name", MARKERS)
def test_the_thinking_ends_after_exactly_its_budget(family, name):
    llm, (_, start, end) = family(name), MARKERS[name]
    encode = llm.get_tokenizer().encode
    opening, endless = encode(start), encode("Z" * 90)
    for budget in 0, 1, 7:
        sample = reply(llm, start + "Z" * 90, thinking_token_budget=budget, max_tokens=60)
        wanted = opening + endless[:budget] + encode(end)
        assert sample.token_ids == (wanted + endless)[:60]
        assert sample.reasoning == ("Z" * budget or None) and set(sample.content) == {"Z"}
    assert reply(llm, start + "Z" * 90, thinking_token_budget=-1, max_tokens=60).content == ""
    text = start + "Z" + end + "Y" * 20
    assert reply(llm, text, thinking_token_budget=7, max_tokens=99).token_ids[:-1] == encode(text)


def test_a_model_that_does_not_think_is_left_alone(family):
    llm = family("qwen3", reasoning_parser="qwen3")
    assert reply(llm, "Z" * 9, thinking_token_budget=2).content == "Z" * 9
    params = SamplingParams(thinking_token_budget=0, logits_processors=[scripted(llm, "ZZ")])
    closed, opened = run(llm, ["<think></think>", "<think>"], params)
    assert (closed.outputs[0].text, opened.outputs[0].text) == ("ZZ", "</think>Z")


@pytest.mark.parametrize("name", MARKERS)
def test_thinking_leaves_room_for_a_constrained_answer_and_for_a_call(family, name):
    parser, start, _ = MARKERS[name]
    llm, choice = family(name, reasoning_parser=parser), ["no", "contradiction"]
    spec = {"structured_outputs": StructuredOutputsParams(choice=choice), "max_tokens": 70}
    for budget in None, 60, 3:
        sample = reply(llm, start + "Z" * 200, thinking_token_budget=budget, **spec)
        assert sample.content in choice
        assert budget == 60 or sample.force_closed == (budget is None)
        assert set(sample.reasoning) == {"Z"} and (len(sample.reasoning) == 3) == (budget == 3)
    sample = reply(llm, start + "Z" * 300, TOOLS[1:], max_tokens=200)
    assert sample.reasoning and sample.force_closed and sample.tool_calls


def test_a_constraint_holds_at_once_for_a_model_that_chooses_not_to_think(family):
    llm = family("gemma4", reasoning_parser="gemma4")
    sample = reply(llm, "Z" * 9, structured_outputs=StructuredOutputsParams(regex="Z{3}"))
    assert (sample.reasoning, sample.content, sample.finish_reason) == (None, "ZZZ", "stop")


def test_a_budget_that_cannot_work_is_refused(family):
    assert not FAMILIES["plain"].thought
    with pytest.raises(ValueError, match="thinking_token_budget needs a model"):
        reply(family("plain"), "", thinking_token_budget=5)
    with pytest.raises(ValueError, match="thinking_token_budget must be -1 or"):
        SamplingParams(thinking_token_budget=-2)


@pytest.mark.parametrize("name", ["gemma4", "gpt-oss"])
def test_thinking_that_is_cut_inside_a_character_leaves_the_answer_whole(family, name):
    llm, start = family(name), MARKERS[name][1]
    assert len(llm.get_tokenizer().encode("Zж")) == 3
    for tools in None, TOOLS[1:]:
        sample = reply(llm, start + "Zж" + "Y" * 50, tools, thinking_token_budget=2, max_tokens=150)
        assert sample.reasoning == "Z\ufffd" and set(sample.content) == (set() if tools else {"Y"})
