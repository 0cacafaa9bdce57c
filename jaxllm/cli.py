"""Implements the `jaxllm` command, with its subcommands `generate`, `batch`, `serve` and `plan`."""

import argparse
import dataclasses
import json
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jaxllm
from jaxllm import EngineArgs
from jaxllm._utils import request_limits
from jaxllm.engine import flags
from jaxllm.entrypoints.asks import sampling_params

_SAMPLING = {
    "max_tokens": (int, "the most tokens of an output"),
    "temperature": (float, "0 takes the likeliest token, and 1 samples as the model does"),
    "top_p": (float, "sample from the likeliest tokens that hold this share"),
    "top_k": (int, "sample from so many of the likeliest tokens"),
    "min_p": (float, "drop tokens below this share of the likeliest one's probability"),
}
# These flags of `vllm serve` concern its own logs and processes, and change no reply.
_IDLE_SERVER_SWITCHES = (
    *("--enable-log-requests", "--disable-log-requests", "--enable-log-outputs"),
    *("--disable-uvicorn-access-log", "--disable-fastapi-docs", "--log-error-stack"),
    "--disable-frontend-multiprocessing",
)
_IDLE_SERVER_FLAGS = "--uvicorn-log-level", "--max-log-len", "--api-server-count"
# What errors say to a Python program, and what takes its place on the command line.
_OTHER_WORDS = {
    ", or use generate()": "",
    "as the lora_path of a LoRARequest": "in --lora-modules",
    "its LoRARequest or its --lora-modules": "it, as a JSON object in --lora-modules,",
    "begun with structured_outputs=": "begun with --schema ",
    "begun with structured_outputs ": "begun with --schema ",
}
_BATCH_EXAMPLE = """\
Each line of IN is a request, and may set any field of SamplingParams:

  {"id": "a", "prompt": "The capital of France is", "max_tokens": 8}
  {"id": "b", "messages": [{"role": "user", "content": "Name a river."}]}

Lines of OpenAI's batch format work too. The sampling flags are defaults for the lines.
"""


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="jaxllm", description=jaxllm.__doc__)
    parser.add_argument("--version", action="version", version=jaxllm.__version__)
    commands = parser.add_subparsers(dest="command", required=True)

    def command(
        name: str, run: Callable[..., None], summary: str, operands: str = "", details: str = ""
    ) -> argparse.ArgumentParser:
        added = commands.add_parser(
            name,
            help=summary,
            usage=f"jaxllm {name} MODEL{operands} [options]",
            description=f"{summary[0].upper()}{summary[1:]}.\n\n{details}",
            conflict_handler="resolve",
            formatter_class=argparse.RawDescriptionHelpFormatter,
        )
        added.add_argument(
            "name",
            metavar="MODEL",
            nargs="?" if name == "serve" else None,
            help="a Hugging Face name or a folder",
        )
        added.add_argument("--quiet", action="store_true", help="print no progress on stderr")
        added.set_defaults(run=run)
        return added

    summary = "print a completion of each prompt"
    generate = command("generate", _generate, summary, " PROMPT [PROMPT ...]")
    generate.add_argument("prompts", metavar="PROMPT", nargs="+", help="a text to continue")
    generate.add_argument("--chat", action="store_true", help="send each prompt as a user's turn")
    summary = "run a file of requests; run it again to resume"
    batch = command("batch", _batch, summary, " IN OUT", _BATCH_EXAMPLE)
    batch.add_argument(
        "input", metavar="IN", type=Path, help="JSON lines or a JSON array, plain or in gzip"
    )
    batch.add_argument("output", metavar="OUT", type=Path, help="gets a JSON line for each result")
    batch.add_argument(
        "--retry-failed", action="store_true", help="run failed lines again, mended or not"
    )
    batch.add_argument(
        "--accept-shorter-context", action="store_true", help="resume where less context fits"
    )
    serve = command("serve", _serve, "answer requests in OpenAI's protocol over HTTP")
    for each in batch, serve:
        each.add_argument(
            "--lora-modules",
            metavar="NAME=PATH",
            nargs="+",
            action="extend",
            default=[],
            help="adapters that a request can name as its 'adapter' or 'model'",
        )
        # vLLM needs this beside --tool-call-parser.
        each.add_argument("--enable-auto-tool-choice", action="store_true", help=argparse.SUPPRESS)
    plan = command("plan", _plan, "print the memory plan, from the configuration alone")
    cards = "t4, l4, a100, a100-80gb, h100, b200, rtx-pro-6000 (Colab's G4) or rtx-5090"
    plan.add_argument("--gpu", type=str.lower, help=f"{cards}; else here")
    _add_sampling(generate, {"max_tokens": 128, "temperature": 0.0})
    _add_sampling(batch, {})
    for each in generate, batch, serve, plan:
        EngineArgs.add_cli_args(each)
    for each in batch, serve:
        each.add_argument("--served-model-name", nargs="+", help="what requests call the model")
    _add_server(serve)
    return parser


def _add_server(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("server")
    for flag, default, meaning in (
        ("--host", "127.0.0.1", "the address to listen on"),
        ("--port", 8000, "the port; 0 takes any that is free"),
        ("--max-body-bytes", request_limits.SERVER_BODY_BYTES, "a larger request gets status 413"),
        (
            "--max-pending",
            request_limits.SERVER_PENDING,
            "past so many samples, requests get status 429",
        ),
    ):
        meaning += f" (default: {default})"
        group.add_argument(flag, type=type(default), default=default, help=meaning)
    group.add_argument("--api-key", nargs="+", help="what clients must send; else $VLLM_API_KEY")
    meaning = "without a key, the other names that a request's Host or Origin may have"
    group.add_argument("--allowed-hosts", nargs="+", default=[], metavar="NAME", help=meaning)
    for flag in _IDLE_SERVER_SWITCHES:
        group.add_argument(flag, action=argparse.BooleanOptionalAction, help=argparse.SUPPRESS)
    for flag in *_IDLE_SERVER_FLAGS, "--config":
        group.add_argument(flag, help=argparse.SUPPRESS)
    group.add_argument("--chat-template-content-format", choices=["auto"], help=argparse.SUPPRESS)


def _add_sampling(parser: argparse.ArgumentParser, defaults: dict[str, Any]) -> None:
    group = parser.add_argument_group("sampling")
    for name, (kind, meaning) in _SAMPLING.items():
        default = defaults.get(name)
        meaning += "" if default is None else f" (default: {default})"
        group.add_argument("--" + name.replace("_", "-"), type=kind, default=default, help=meaning)
    group.add_argument("--stop", action="append", help="ends an output; may be given several times")
    group.add_argument(
        "--schema", metavar="FILE", type=Path, help="a JSON Schema that the outputs conform to"
    )


def _sampling(args: argparse.Namespace) -> dict[str, Any]:
    """Returns the sampling flags that have a value, as a batch line would spell them."""
    values = {name: getattr(args, name) for name in (*_SAMPLING, "stop")}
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


def _generate(args: argparse.Namespace, settings: EngineArgs) -> None:
    params = sampling_params(_sampling(args))
    llm, bar = jaxllm.LLM.from_engine_args(settings), sys.stderr.isatty() and not args.quiet
    if args.chat:
        turns = [[{"role": "user", "content": prompt}] for prompt in args.prompts]
        outputs = llm.chat(turns, params, use_tqdm=bar)
    else:
        outputs = llm.generate(args.prompts, params, use_tqdm=bar)
    for prompt, output in zip(args.prompts, outputs, strict=True):
        if output.error:
            raise ValueError(output.error)
        text = output.outputs[0].text
        print(f"> {prompt}\n{text}\n" if len(outputs) > 1 else text)


def _batch(args: argparse.Namespace, settings: EngineArgs) -> None:
    from jaxllm.batch.job import run_batch  # Late, as it imports JAX.

    settings.disable_log_stats = True
    results = run_batch(
        settings,
        args.input,
        args.output,
        _sampling(args),
        use_tqdm=not args.quiet,
        retry_failed=args.retry_failed,
        lora_modules=args.lora_modules,
        accept_shorter_context=args.accept_shorter_context,
    )
    advice = ". Once they are mended, --retry-failed runs them again" if results.errors else ""
    if closed := len(results.force_closed):
        advice += f". {closed} ran out of tokens and were closed by force: raise --max-tokens"
    if advice or not args.quiet:
        summary = f"{args.output}: {results.count} results, {results.errors} errors{advice}"
        print(summary, file=sys.stderr)


def _serve(args: argparse.Namespace, settings: EngineArgs) -> None:
    from jaxllm.batch.adapters import declared
    from jaxllm.server.running import Settings, run_command  # Late, as it needs the extra.

    adapters = list(declared(args.lora_modules).values())
    settings.enable_lora |= bool(adapters)
    own = args.host, args.port, args.api_key, adapters, args.max_body_bytes, args.max_pending
    run_command(settings, Settings(*own, args.allowed_hosts), quiet=args.quiet)


def _plan(args: argparse.Namespace, settings: EngineArgs) -> None:
    from jaxllm.engine.startup.build import plan_memory

    print(plan_memory(settings, args.gpu))


def _with_flags(error: Exception) -> str:
    """Returns an error's message with the flags in place of Python's keywords."""
    if getattr(error, "code", None) == "context_length_exceeded":
        return str(error).split(" Shorten it")[0] + " Shorten it, or raise --max-model-len."
    names = [field.name for field in dataclasses.fields(EngineArgs)]
    message = str(error)
    for in_python, here in _OTHER_WORDS.items():
        message = message.replace(in_python, here)
    return flags.as_flags(message, [*names, *_SAMPLING])


def main(argv: Sequence[str] | None = None) -> int:
    """Runs the command, and returns its exit status."""
    try:
        args = _parser().parse_args(flags.in_one_spelling(sys.argv[1:] if argv is None else argv))
        if vars(args).get("config"):
            raise ValueError("--config is not supported. Give the file's settings as flags.")
        if (args.model is None) == (args.name is None):
            raise ValueError("Give the model once, as the first argument.")
        args.model = args.name or args.model
        if args.quiet:
            args.use_tqdm_on_load = False
        args.run(args, EngineArgs.from_cli_args(args))
    except (ValueError, OSError, ImportError) as error:
        print(f"jaxllm: {_with_flags(error)}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0
