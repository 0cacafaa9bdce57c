"""The `jaxllm` command."""

import argparse
import sys
from collections.abc import Sequence

import jaxllm
from jaxllm import EngineArgs, SamplingParams


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="jaxllm", description=jaxllm.__doc__)
    parser.add_argument("--version", action="version", version=jaxllm.__version__)
    commands = parser.add_subparsers(dest="command", required=True)
    generate = commands.add_parser("generate", help="print a completion of each prompt")
    generate.add_argument("name", metavar="MODEL", help="a Hugging Face name or a folder")
    generate.add_argument("prompts", metavar="PROMPT", nargs="+")
    generate.add_argument("--chat", action="store_true", help="send each prompt as a user's turn")
    generate.add_argument("--max-tokens", type=int, default=128, help="default: 128")
    generate.add_argument("--temperature", type=float, default=0.0, help="default: 0, greedy")
    generate.add_argument("--top-p", type=float, default=1.0)
    generate.add_argument("--top-k", type=int, default=0)
    generate.add_argument("--min-p", type=float, default=0.0)
    generate.add_argument("--stop", action="append", help="may be given several times")
    EngineArgs.add_cli_args(generate)
    return parser


def _generate(args: argparse.Namespace) -> None:
    if args.model is not None:
        raise ValueError("Give the model as the first argument, not with --model.")
    args.model = args.name
    fields = ("max_tokens", "temperature", "top_p", "top_k", "min_p", "stop")
    params = SamplingParams(**{name: getattr(args, name) for name in fields})
    llm, bar = jaxllm.LLM.from_engine_args(EngineArgs.from_cli_args(args)), sys.stderr.isatty()
    if args.chat:
        turns = [[{"role": "user", "content": prompt}] for prompt in args.prompts]
        outputs = llm.chat(turns, params, use_tqdm=bar)
    else:
        outputs = llm.generate(args.prompts, params, use_tqdm=bar)
    for prompt, output in zip(args.prompts, outputs, strict=True):
        text = output.outputs[0].text
        print(f"> {prompt}\n{text}\n" if len(outputs) > 1 else text)


def main(argv: Sequence[str] | None = None) -> int:
    try:
        _generate(_parser().parse_args(argv))
    except (ValueError, OSError) as error:
        print(f"jaxllm: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0
