"""Implements `jaxllm generate`."""

import argparse
import sys

import jaxllm
from jaxllm import EngineArgs
from jaxllm.cli import options
from jaxllm.entrypoints.asks import conversation, sampling_params

SUMMARY = "print a completion of each prompt"
OPERANDS = "MODEL [PROMPT ...]"
_MAX_TOKENS = 128


def add_flags(parser: argparse.ArgumentParser) -> None:
    meaning = "a text to continue; with -, or with none in a pipe, each line of standard input"
    # With nargs="*", argparse would refuse prompts that follow a flag.
    parser.add_argument("prompts", metavar="PROMPT", nargs="+", help=meaning).required = False
    options.add_roles(parser)
    options.add_adapter(parser)
    options.add_sampling(parser, max_tokens=str(_MAX_TOKENS), temperature="0, or 1 with --n")
    EngineArgs.add_cli_args(parser)


def run(args: argparse.Namespace, settings: EngineArgs) -> None:
    # Several greedy samples would all be the same.
    defaults = {"max_tokens": _MAX_TOKENS, "temperature": 1.0 if (args.n or 1) > 1 else 0.0}
    params = sampling_params(defaults | options.sampling(args))
    prompts, adapter = _prompts(args.prompts), options.adapter(args, settings)
    llm, bar = jaxllm.LLM.from_engine_args(settings), sys.stderr.isatty() and not args.quiet
    if options.is_chat(args):
        turns = [conversation(prompt, args.system_prompt) for prompt in prompts]
        outputs = llm.chat(turns, params, use_tqdm=bar, lora_request=adapter)
    else:
        outputs = llm.generate(prompts, params, use_tqdm=bar, lora_request=adapter)
    for prompt, output in zip(prompts, outputs, strict=True):
        if output.error:
            raise ValueError(output.error)
        for sample in output.outputs:
            print(f"> {prompt}\n{sample.text}\n" if len(prompts) * params.n > 1 else sample.text)


def _prompts(given: list[str] | None) -> list[str]:
    """Returns the prompts, with the lines of standard input in the place of `-`."""
    if not given and sys.stdin.isatty():
        raise ValueError(
            "Give a prompt, or pipe in one on each line. To converse, use jaxllm chat."
        )
    prompts = []
    for prompt in given or ["-"]:
        prompts += _piped_lines() if prompt == "-" else [prompt]
    if not prompts:
        raise ValueError("There is no prompt, neither as an argument nor on standard input.")
    return prompts


def _piped_lines() -> list[str]:
    try:
        text = sys.stdin.buffer.read().decode("utf-8-sig")
    except UnicodeDecodeError as error:
        problem = f"Standard input is not UTF-8 at byte {error.start + 1}."
        raise ValueError(f"{problem} Convert it, as with iconv.") from None
    return [line.removesuffix("\r") for line in text.split("\n") if line.strip()]
