"""Implements the `jaxllm` command. Each of its subcommands has a module."""

import argparse
import dataclasses
import sys
from collections.abc import Sequence

import jaxllm
from jaxllm import EngineArgs
from jaxllm.cli import batch, chat, generate, options, plan, serve
from jaxllm.engine import flags

# What errors say to a Python program, and what takes its place on the command line.
_OTHER_WORDS = {
    ", or use generate()": "",
    "as the lora_path of a LoRARequest": "in --lora-modules",
    "its LoRARequest or its --lora-modules": "it, as a JSON object in --lora-modules,",
    "begun with structured_outputs=": "begun with --schema ",
    "begun with structured_outputs ": "begun with --schema ",
    "begun with chat=True": "begun with --chat",
    "begun with chat ": "begun with --chat ",
    "begun with labels ": "begun with --labels ",
    "begun with template ": "begun with --template ",
}
_OWN_FLAGS = *options.SAMPLING, "template", "system_prompt", "labels", "labels_column"


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="jaxllm", description=jaxllm.__doc__)
    parser.add_argument("--version", action="version", version=jaxllm.__version__)
    commands = parser.add_subparsers(dest="command", required=True)
    for module in generate, chat, batch, serve, plan:
        name, summary = module.__name__.rpartition(".")[2], module.SUMMARY
        added = commands.add_parser(
            name,
            help=summary,
            usage=f"jaxllm {name} {module.OPERANDS} [options]",
            description=f"{summary[0].upper()}{summary[1:]}.\n\n{getattr(module, 'DETAILS', '')}",
            conflict_handler="resolve",
            formatter_class=argparse.RawDescriptionHelpFormatter,
        )
        added.add_argument(
            "name",
            metavar="MODEL",
            nargs="?" if module is serve else None,
            help="a Hugging Face name or a folder",
        )
        added.add_argument("--quiet", action="store_true", help="print no progress on stderr")
        added.set_defaults(run=module.run)
        module.add_flags(added)
    return parser


def _with_flags(error: Exception, command: str) -> str:
    """Returns an error's message with the flags in place of Python's keywords."""
    if getattr(error, "code", None) == "context_length_exceeded":
        return str(error).split(" Shorten it")[0] + " Shorten it, or raise --max-model-len."
    names = [field.name for field in dataclasses.fields(EngineArgs)]
    message = str(error)
    for in_python, here in _OTHER_WORDS.items():
        message = message.replace(in_python, here)
    if command in ("generate", "chat"):
        message = message.replace("pass this in --lora-modules", "pass this as --adapter")
    return flags.as_flags(message, [*names, *_OWN_FLAGS])


def main(argv: Sequence[str] | None = None) -> int:
    """Runs the command, and returns its exit status."""
    words = list(sys.argv[1:] if argv is None else argv)
    command = words[0] if words else ""
    if command == "chat":  # As in vLLM, -q means --quantization only in the other commands.
        words = ["--quick" if word == "-q" else word for word in words]
    try:
        args = _parser().parse_args(flags.in_one_spelling(words))
        if vars(args).get("config"):
            raise ValueError("--config is not supported. Give the file's settings as flags.")
        if (args.model is None) == (args.name is None):
            raise ValueError("Give the model once, as the first argument.")
        args.model = args.name or args.model
        if args.quiet:
            args.use_tqdm_on_load = False
        args.run(args, EngineArgs.from_cli_args(args))
    except (ValueError, OSError, ImportError) as error:
        print(f"jaxllm: {_with_flags(error, command)}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0
