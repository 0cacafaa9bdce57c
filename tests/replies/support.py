"""Tiny random models with each family's markers, and replies as those families write them."""

from typing import NamedTuple

from benchmarks.shapes import write_config
from jaxllm import LLM

EOS = 1
USER = [{"role": "user", "content": "a"}]
WEATHER = {
    "type": "object",
    "properties": {"city": {"type": "string"}, "days": {"type": "integer"}},
    "required": ["city"],
}


def tool(name, parameters=None):
    return {"type": "function", "function": {"name": name, "parameters": parameters}}


TOOLS = [tool("get_weather", WEATHER), tool("now")]
ARGUMENTS = {"city": "São Paulo 12", "days": 3}
_JSON = '{"city": "São Paulo 12", "days": 3}'
CALLS = [("get_weather", ARGUMENTS), ("now", {})]


class Family(NamedTuple):
    signs: str  # What its chat template shows of its format.
    special: list[str]
    added: list[str]
    thought: str  # It holds the reasoning "Hm, so."
    calls: str  # It holds `CALLS`, or only the first.
    answer: str = "It is <b>mild</b>."
    opening: str = ""  # What the prompt ends with.


_THINK = ["<think>", "</think>"]
_DEEPSEEK = [
    f"<｜tool▁{part}｜>" for part in ("calls▁begin", "call▁begin", "sep", "call▁end", "calls▁end")
]
_CALLS_BEGIN, _BEGIN, _SEP, _END, _CALLS_END = _DEEPSEEK
_ARRAY = f'[{{"name": "get_weather", "arguments": {_JSON}}}, {{"name": "now", "arguments": {{}}}}]'
_HARMONY = ["<|start|>", "<|channel|>", "<|message|>", "<|end|>", "<|constrain|>", "<|call|>"]
FAMILIES = {
    "qwen3": Family(
        '<tool_call>{"name"</tool_call>', [], [*_THINK, "<tool_call>", "</tool_call>"],
        "<think>\nHm, so.\n</think>\n\n",
        f'<tool_call>\n{{"name": "get_weather", "arguments": {_JSON}}}\n</tool_call>\n'
        '<tool_call>\n{"name": "now", "arguments": {}}\n</tool_call>',
    ),
    "qwen3.5": Family(
        "<tool_call><function=<parameter=", [], [*_THINK, "<tool_call>", "</tool_call>"],
        "Hm, so.\n</think>\n\n",
        "<tool_call>\n<function=get_weather>\n<parameter=city>\nSão Paulo 12\n</parameter>\n"
        "<parameter=days>\n3\n</parameter>\n</function>\n</tool_call>\n"
        "<tool_call>\n<function=now>\n</function>\n</tool_call>",
        opening="<think>\n",
    ),
    "gemma4": Family(
        "<|tool_call>", ["<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", '<|"|>'], [],
        "<|channel>thought\nHm, so.\n<channel|>",
        '<|tool_call>call:get_weather{city:<|"|>São Paulo 12<|"|>,days:3}<tool_call|>'
        "<|tool_call>call:now{}<tool_call|>",
    ),
    "gpt-oss": Family(
        "<|channel|><|call|>", _HARMONY, [],
        "<|channel|>analysis<|message|>Hm, so.<|end|><|start|>assistant",
        f"<|channel|>commentary to=functions.get_weather <|constrain|>json<|message|>{_JSON}",
        "<|channel|>final<|message|>It is <b>mild</b>.", "<|start|>assistant",
    ),
    "llama3": Family(
        '<|start_header_id|>"parameters": ', ["<|python_tag|>"], [], "",
        f'<|python_tag|>{{"name": "get_weather", "parameters": {_JSON}}}',
    ),
    "mistral": Family("[TOOL_CALLS]", ["[TOOL_CALLS]"], [], "", f"[TOOL_CALLS] {_ARRAY}"),
    "ministral3": Family(
        "[TOOL_CALLS][ARGS]", ["[TOOL_CALLS]", "[ARGS]", "[THINK]", "[/THINK]"], [],
        "[THINK]Hm, so.[/THINK]", f"[TOOL_CALLS]get_weather[ARGS]{_JSON}[TOOL_CALLS]now[ARGS]{{}}",
    ),
    "deepseek": Family(
        f"{_BEGIN}```json", [], [*_THINK, *_DEEPSEEK], "Hm, so.\n</think>\n\n",
        f"{_CALLS_BEGIN}{_BEGIN}function{_SEP}get_weather\n```json\n{_JSON}\n```{_END}\n"
        f"{_BEGIN}function{_SEP}now\n```json\n{{}}\n```{_END}{_CALLS_END}",
        opening="<think>\n",
    ),
    "granite": Family(
        "<|start_of_role|><|tool_call|>", ["<|tool_call|>"], [], "", f"<|tool_call|>{_ARRAY}"
    ),
    "plain": Family("", [], [], "", ""),
}  # fmt: skip
ONE_CALL = "gpt-oss", "llama3", "plain"


def build(name, folder, response_template=None, **options):
    from transformers import PreTrainedTokenizerFast

    from tests.structured.conftest import LOGITS, _byte_level

    family, backend = FAMILIES[name], _byte_level()
    backend.add_special_tokens(family.special)
    backend.add_tokens(family.added)
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>")
    tokenizer.chat_template = (
        "{# " + family.signs + " #}{% for t in tools or [] %}{{ t.function.name }}{% endfor %}"
        "{% for m in messages %}{{ m.reasoning_content }}{{ m.content }}</s>{% endfor %}"
        "{{ " + repr(family.opening) + " }}"
    )
    tokenizer.response_template = response_template
    tokenizer.save_pretrained(folder)
    write_config("tiny", folder, vocab_size=LOGITS, bos_token_id=0, eos_token_id=EOS)
    sizes = {"max_num_seqs": 8, "max_num_batched_tokens": 8, "max_model_len": 512}
    return LLM(str(folder), dtype="float32", load_format="dummy", **sizes | options)


def scripted(llm, text):
    """Returns a logits processor that makes the model write a text, wherever it is allowed to."""
    import jax.numpy as jnp
    from jax.tree_util import Partial

    ids = llm.get_tokenizer().encode(text, add_special_tokens=False)
    return Partial(_follow, jnp.array(ids + [EOS] * (512 - len(ids))))


def _follow(script, history, logits):
    return logits.at[script[history.length - history.prompt_length]].add(1000)


def called(calls):
    return [(call["function"]["name"], call["function"]["arguments"]) for call in calls]
