"""Defines and reads the flags that several subcommands share."""

import argparse
import json
from pathlib import Path
from typing import Any

from jaxllm import EngineArgs
from jaxllm.lora.request import LoRARequest

SAMPLING = {
    "n": (int, "how many outputs to sample for each prompt"),
    "max_tokens": (int, "the most tokens of an output"),
    "temperature": (float, "0 takes the likeliest token, and 1 samples as the model does"),
    "top_p": (float, "sample from the likeliest tokens that hold this share"),
    "top_k": (int, "sample from so many of the likeliest tokens"),
    "min_p": (float, "drop tokens below this share of the likeliest one's probability"),
}


def add_sampling(parser: argparse.ArgumentParser, *, with_n: bool = True, **notes: str) -> None:
    """Adds the sampling flags. `notes` says what some of them default to."""
    group = parser.add_argument_group("sampling")
    for name, (kind, meaning) in SAMPLING.items():
        meaning += f" (default: {notes[name]})" if name in notes else ""
        if with_n or name != "n":
            group.add_argument("--" + name.replace("_", "-"), type=kind, help=meaning)
    group.add_argument("--stop", action="append", help="ends an output; may be given several times")
    group.add_argument(
        "--schema", metavar="FILE", type=Path, help="a JSON Schema that the outputs conform to"
    )


def sampling(args: argparse.Namespace) -> dict[str, Any]:
    """Returns the sampling flags that have a value, as a batch line would spell them."""
    values = {name: vars(args).get(name) for name in (*SAMPLING, "stop")}
    if args.schema:
        values["structured_outputs"] = {"json": _read_schema(args.schema)}
    return {name: value for name, value in values.items() if value is not None}


def _read_schema(path: Path) -> Any:
    """Reads and checks a JSON Schema, so that a bad one fails before the model loads."""
    from jaxllm.structured.compiler import check_schema  # Late, as it imports jsonschema.

    try:
        check_schema(schema := json.loads(path.read_bytes()))
    except (ValueError, RecursionError) as error:
        raise ValueError(f"--schema {path} is not a usable JSON Schema: {error}") from error
    return schema


def add_roles(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--chat", action="store_true", help="send each prompt as a user's turn")
    parser.add_argument(
        "--system-prompt", metavar="TEXT", help="a system message for each prompt; implies --chat"
    )


def is_chat(args: argparse.Namespace) -> bool:
    return bool(args.chat or args.system_prompt is not None)


def add_adapter(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--adapter", metavar="PATH", help="a LoRA adapter: a folder or a Hugging Face name"
    )


def adapter(args: argparse.Namespace, settings: EngineArgs) -> LoRARequest | None:
    """Returns the request for `--adapter`, and turns adapters on if there is one."""
    settings.enable_lora |= bool(args.adapter)
    return LoRARequest(args.adapter, 1, args.adapter) if args.adapter else None


def add_request_names(parser: argparse.ArgumentParser) -> None:
    """Adds the flags that name what requests in JSON can ask for. Call it after the settings."""
    parser.add_argument("--served-model-name", nargs="+", help="what requests call the model")
    parser.add_argument(
        "--lora-modules",
        metavar="NAME=PATH",
        nargs="+",
        action="extend",
        default=[],
        help="adapters that a request can name as its 'adapter' or 'model'",
    )
    # vLLM needs this beside --tool-call-parser.
    parser.add_argument("--enable-auto-tool-choice", action="store_true", help=argparse.SUPPRESS)
