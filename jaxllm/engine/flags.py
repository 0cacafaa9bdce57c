"""Defines a command-line flag, with its help, for each of the engine's settings."""

import argparse
import contextlib
import dataclasses
import decimal
import itertools
import json
import re
import typing
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from jaxllm.engine import vllm_keywords

_SHORT = {
    **{"tensor_parallel_size": "-tp", "pipeline_parallel_size": "-pp", "data_parallel_size": "-dp"},
    **{"enable_expert_parallel": "-ep", "quantization": "-q", "compilation_config": "-cc"},
    **{"speculative_config": "-sc", "attention_config": "-ac"},
}
_LONG = {short: "--" + name.replace("_", "-") for name, short in _SHORT.items()}
# These keywords of vLLM take a list or are switches, which their fields' types do not show.
_LISTS = (
    *("cudagraph_capture_sizes", "ignore_patterns", "offload_params"),
    *("cpu_offload_params", "collect_detailed_traces", "kv_cache_dtype_skip_layers"),
)
_SWITCHES = (
    *("numa_bind", "monokernel", "skip_mm_profiling", "cudagraph_metrics"),
    *("kv_cache_metrics", "aggregate_engine_logging", "kv_sharing_fast_prefill"),
    *("specialize_active_lora", "scheduler_reserve_full_isl", "ray_workers_use_nsight"),
    *("release_weight_page_cache", "mm_encoder_fp8_scale_save_every_wrap"),
)


def add_flags(
    parser: argparse.ArgumentParser,
    fields: Iterable[dataclasses.Field[Any]],
    choices: Mapping[str, tuple[str, ...]],
) -> None:
    """Adds a flag to the parser for each field of `EngineArgs`.

    A flag that is not given parses as None. Flags that only vLLM needs are left out of the help.
    """
    for field in fields:
        name, options = field.name, _parsing(field)
        if not field.metadata:
            parser.add_argument(*_flags(name), dest=name, help=argparse.SUPPRESS, **options)
            continue
        if name in choices:
            options["metavar"] = "{" + ",".join(choices[name]) + "}"
        meaning = re.sub(r"\]\([^)]*\)|[\[`]", "", field.metadata["help"])  # This drops Markdown.
        if field.default not in (None, dataclasses.MISSING):
            meaning += f" (default: {field.default})"
        if title := field.metadata.get("group"):
            group = parser.add_argument_group(title)
        group.add_argument(*_flags(name), help=meaning, **options)


def _flag(name: str) -> str:
    return "--" + name.strip("_").replace("_", "-")


def _flags(name: str) -> list[str]:
    return [_flag(name), *([_SHORT[name]] if name in _SHORT else [])]


def in_one_spelling(arguments: Sequence[str]) -> list[str]:
    """Rewrites vLLM's other spellings of flags: with underscores, and with dots into an object."""
    found: list[str] = []
    dotted: list[tuple[str, list[str], Any]] = []
    rest = iter(arguments)
    for argument in rest:
        if argument == "--":
            rest = itertools.chain(["--"], rest)
            break
        if level := re.fullmatch(r"-O=?(\d)", argument):
            found.append(f"--optimization-level={level[1]}")
        elif not (flag := re.fullmatch(r"(--?[a-z][\w-]*)((?:\.[\w-]+)*)(=.*)?", argument, re.S)):
            found.append(argument)
        else:
            name = _LONG.get(flag[1], flag[1].replace("_", "-"))
            if flag[2]:
                value = _json_or_text(flag[3][1:] if flag[3] else next(rest, ""))
                dotted.append((name, flag[2][1:].replace("-", "_").split("."), value))
            else:
                found.append(name + (flag[3] or ""))
    objects = {name: _last_object(found, name) for name, _, _ in dotted}
    for name, (*path, key), value in dotted:
        place = objects[name]
        for step in path:
            if not isinstance(place := place.setdefault(step, {}), dict):
                raise ValueError(f"{name} sets {step} to a value, and also sets keys inside it.")
        place[key] = value
    return [*found, *(f"{name}={json.dumps(its)}" for name, its in objects.items()), *rest]


def _json_or_text(text: str) -> Any:
    with contextlib.suppress(ValueError):
        return json.loads({"True": "true", "False": "false"}.get(text, text))
    return text


def _last_object(arguments: list[str], name: str) -> dict[str, Any]:
    """Returns the object that a flag is given whole, or an empty one."""
    found: Any = {}
    for argument, following in itertools.pairwise([*arguments, ""]):
        flag, equals, value = argument.partition("=")
        if flag == name:
            found = _json_or_text(value if equals else following)
    if not isinstance(found, dict):
        raise ValueError(f"{name} must be a JSON object, since other flags set keys inside it.")
    return found


def as_flags(message: str, names: Iterable[str]) -> str:
    """Rewrites the settings that a message names, such as `dtype='float32'`, as their flags."""

    def flag(match: re.Match[str]) -> str:
        name, equals, switch = match.groups()
        after = message[match.end() :]
        # A name of one word is also plain English, unless it is the subject of a rule.
        is_setting = equals or "_" in name or (not match.start() and after.startswith(" must "))
        if name not in known or not is_setting:
            return match[0]
        has_value = equals and not switch and after[:1] not in " ,."
        return _flag(f"no_{name}" if switch == "False" else name) + (" " if has_value else "")

    # A name inside quotes or a path is the user's own text.
    known, word = set(names), r"(?<![\w'\"/.-])([a-z_]+)"
    return re.sub(rf"{word}(?:(=)(True|False)?|(?![\w/('\"]|[.-]\w))", flag, message)


def _count(text: str) -> int:
    """Reads a number as vLLM does: 32k is 32,000, 32K is 32,768, and "auto" is -1."""
    if not (found := re.fullmatch(r"(\d+(?:\.\d+)?)([kmgtKMGT])", text)):
        return -1 if text == "auto" else int(text)
    base = 1024 if found[2].isupper() else 1000
    return int(decimal.Decimal(found[1]) * base ** ("kmgt".index(found[2].lower()) + 1))


def _parsing(field: dataclasses.Field[Any]) -> dict[str, Any]:
    """Returns the keywords of `add_argument` that parse this field's values."""
    kind = (typing.get_args(field.type) or (field.type,))[0]
    if field.name in _LISTS or kind == list[str]:
        return {"nargs": "+"}
    if field.name in vllm_keywords.DEFAULTS:
        kind = float if field.name in ("cpu_offload_gb", "swap_space") else type(field.default)
        if field.name in ("data_parallel_size_local", "data_parallel_rank"):
            kind = int
        if field.name.startswith(("enable_", "disable_", "use_")) or field.name in _SWITCHES:
            kind = bool
    if kind is bool:
        return {"action": argparse.BooleanOptionalAction}
    return {"type": _count if kind is int else kind if kind in (float, str) else _parse}


def _parse(text: str) -> Any:
    """Parses a JSON object or array, and returns any other text unchanged."""
    return json.loads(text) if text.startswith(("{", "[")) else text
