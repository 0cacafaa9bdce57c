"""Implements `jaxllm chat`, a conversation with an engine in this process."""

import argparse
import contextlib
import importlib
import sys
from typing import TYPE_CHECKING

from jaxllm import EngineArgs
from jaxllm.cli import options
from jaxllm.entrypoints.asks import sampling_params

if TYPE_CHECKING:
    from jaxllm.cli.conversation import Conversation

SUMMARY = "converse with a model"
OPERANDS = "MODEL"
DETAILS = "Ctrl-C ends a reply, /clear begins a new conversation, and Ctrl-D leaves."


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--system-prompt", metavar="TEXT", help="begins the conversation")
    options.add_adapter(parser)
    options.add_sampling(parser, with_n=False, max_tokens="what the context has room for")
    EngineArgs.add_cli_args(parser)
    parser.add_argument(
        "-q", "--quick", metavar="MESSAGE", help="print the reply to one message, and leave"
    )


def run(args: argparse.Namespace, settings: EngineArgs) -> None:
    from jaxllm.cli.conversation import Conversation  # Late, as these import JAX.
    from jaxllm.engine.llm_engine import LLMEngine

    sampling_params(sampling := options.sampling(args))
    adapter = options.adapter(args, settings)
    settings.disable_log_stats = True
    with LLMEngine(settings) as engine:
        conversation = Conversation(engine, sampling, adapter, args.system_prompt)
        if args.quick is None:
            _converse(conversation)
        else:
            _answer(conversation, args.quick, "Shorten the message")


def _converse(conversation: "Conversation") -> None:
    if is_typed := sys.stdin.isatty():
        with contextlib.suppress(ImportError):  # It gives `input` editing keys and a history.
            importlib.import_module("readline")
        print(DETAILS, file=sys.stderr)
    way_out = "Type /clear to begin a new conversation"
    while True:
        try:
            message = input("> " if is_typed else "")
            if message.strip() == "/clear":
                conversation.clear()
            elif message.strip():
                _answer(conversation, message, way_out)
        except EOFError:
            print(end="\n" if is_typed else "")
            return
        except KeyboardInterrupt:
            if not is_typed:
                raise
            print()
        except ValueError as error:
            if getattr(error, "code", None) != "context_length_exceeded":
                raise
            _say_it_is_full(conversation, f"so this message was not sent. {way_out}")


def _answer(conversation: "Conversation", message: str, way_out: str) -> None:
    """Prints the reply as it is made, and then why it was cut short, if it was."""
    cut_by = conversation.send(message, lambda text: print(text, end="", flush=True))
    print(flush=True)
    if cut_by == "context":
        _say_it_is_full(conversation, f"so the reply was cut short. {way_out}")
    elif cut_by == "max_tokens":
        print("The reply was cut short by --max-tokens.", file=sys.stderr)


def _say_it_is_full(conversation: "Conversation", effect: str) -> None:
    problem = f"The context of {conversation.context} tokens is full"
    print(f"{problem}, {effect}, or raise --max-model-len.", file=sys.stderr)
