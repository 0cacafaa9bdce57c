"""A reply that a family's published chat template writes is allowed, and is read back."""

import importlib.metadata

import pytest

from tests.replies.support import CALLS, ONE_CALL, USER, WEATHER, called
from tests.replies.test_parsing import reply

# TRL ships these. Each has the family whose tokens it uses, and the text that ends its turn.
TEMPLATES = {
    "qwen2_5": ("qwen3", "<|im_end|>"),
    "qwen3": ("qwen3", "<|im_end|>"),
    "qwen3_coder": ("qwen3", "<|im_end|>"),
    "qwen3_5_think": ("qwen3.5", "<|im_end|>"),
    "qwen3_6": ("qwen3.5", "<|im_end|>"),
    "gemma4": ("gemma4", "<|tool_response>"),
    "gptoss": ("gpt-oss", "<|call|>"),
    "llama3_1": ("llama3", "<|eot_id|>"),
    "llama3_2": ("llama3", "<|eot_id|>"),
    "mistral_medium_3_5": ("ministral3", "</s>"),
}
TOOLS = [
    {"type": "function", "function": {"name": name, "description": "", "parameters": schema}}
    for name, schema in [("get_weather", WEATHER), ("now", {"type": "object", "properties": {}})]
]


def published(name):
    try:
        trl = importlib.metadata.distribution("trl")
    except importlib.metadata.PackageNotFoundError:
        pytest.skip("needs TRL's copies of the templates")
    return trl.locate_file(f"trl/chat_templates/{name}.jinja").read_text("utf-8")


@pytest.mark.parametrize("template", TEMPLATES)
@pytest.mark.parametrize("choice", [None, "auto", "required"])
def test_calls_as_the_template_writes_them(family, template, choice):
    name, end = TEMPLATES[template]
    llm, source = family(name, max_model_len=2048), published(template)
    calls = CALLS[: 1 if name in ONE_CALL else 2]
    turn = {
        "role": "assistant",
        "content": "",
        "tool_calls": [
            {"type": "function", "function": {"name": n, "arguments": a}} for n, a in calls
        ],
        **dict.fromkeys(("reasoning_content", "thinking"), "Hm, so."),
    }
    options = {"tools": TOOLS, "chat_template": source, "tokenize": False, "enable_thinking": True}
    render = llm.get_tokenizer().apply_chat_template
    prompt, whole = (
        render(USER, add_generation_prompt=True, **options),
        render([*USER, turn], **options),
    )
    assert whole.startswith(prompt)
    text = whole[len(prompt) : whole.rindex(end)]
    sample = reply(
        llm, text, tools=TOOLS, tool_choice=choice, chat_template=source,
        chat_template_kwargs={"enable_thinking": True},
    )  # fmt: skip
    assert (called(sample.tool_calls), sample.content, sample.parse_error) == (calls, "", None)
    assert sample.reasoning == ("Hm, so." if "Hm, so." in text else None)
    assert sample.token_ids[:-1] == llm.get_tokenizer().encode(text, add_special_tokens=False)
