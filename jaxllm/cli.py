"""The `jaxllm` command."""

import argparse
import contextlib
import logging
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import jaxllm
from jaxllm import EngineArgs, SamplingParams

_SAMPLING = {"max_tokens": int, "temperature": float, "top_p": float, "top_k": int, "min_p": float}


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="jaxllm", description=jaxllm.__doc__)
    parser.add_argument("--version", action="version", version=jaxllm.__version__)
    commands = parser.add_subparsers(dest="command", required=True)

    def command(name: str, run: Callable[..., None], summary: str) -> argparse.ArgumentParser:
        added = commands.add_parser(name, help=summary, description=summary)
        added.add_argument("name", metavar="MODEL", help="a Hugging Face name or a folder")
        added.set_defaults(run=run)
        return added

    generate = command("generate", _generate, "print a completion of each prompt")
    generate.add_argument("prompts", metavar="PROMPT", nargs="+")
    generate.add_argument("--chat", action="store_true", help="send each prompt as a user's turn")
    batch = command("batch", _batch, "run a file of requests; run it again to resume")
    batch.add_argument("input", metavar="IN", type=Path, help="a JSON line for each request")
    batch.add_argument("output", metavar="OUT", type=Path, help="gets one for each result")
    plan = command("plan", _plan, "print the memory plan, from the configuration alone")
    plan.add_argument("--gpu", type=str.lower, help="t4, l4, a100, a100-80gb or h100; else here")
    for each in generate, batch:
        for name, kind in _SAMPLING.items():
            each.add_argument("--" + name.replace("_", "-"), type=kind)
        each.add_argument("--stop", action="append", help="may be given several times")
    generate.set_defaults(max_tokens=128, temperature=0.0)
    for each in generate, batch, plan:
        EngineArgs.add_cli_args(each)
    return parser


def _sampling(args: argparse.Namespace) -> dict[str, Any]:
    values = {name: getattr(args, name) for name in (*_SAMPLING, "stop")}
    return {name: value for name, value in values.items() if value is not None}


def _generate(args: argparse.Namespace, settings: EngineArgs) -> None:
    params = SamplingParams(**_sampling(args))
    llm, bar = jaxllm.LLM.from_engine_args(settings), sys.stderr.isatty()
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
    from jaxllm.batch.job import run_batch  # It brings JAX.

    settings.disable_log_stats = True
    results = run_batch(settings, args.input, args.output, _sampling(args), use_tqdm=True)
    print(f"{args.output}: {results.count} results, {results.errors} errors", file=sys.stderr)


def _plan(args: argparse.Namespace, settings: EngineArgs) -> None:
    from jaxllm.engine.startup import plan_memory

    print(plan_memory(settings, args.gpu))


@contextlib.contextmanager
def _showing_the_log() -> Iterator[None]:
    """Prints the engine's start-up line, which names the device and the kernels, to stderr."""
    logger, handler = logging.getLogger("jaxllm"), logging.StreamHandler()
    level = logger.level
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)


def main(argv: Sequence[str] | None = None) -> int:
    try:
        args = _parser().parse_args(argv)
        if args.model is not None:
            raise ValueError("Give the model as the first argument, not with --model.")
        args.model = args.name
        with _showing_the_log():
            args.run(args, EngineArgs.from_cli_args(args))
    except (ValueError, OSError, ImportError) as error:
        print(f"jaxllm: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0
