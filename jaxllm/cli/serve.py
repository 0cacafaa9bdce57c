"""Implements `jaxllm serve`."""

import argparse

from jaxllm import EngineArgs
from jaxllm._utils import request_limits
from jaxllm.cli import options

SUMMARY = "answer requests in OpenAI's protocol over HTTP"
OPERANDS = "MODEL"
# These flags of `vllm serve` concern its own logs and processes, and change no reply.
_IDLE_SERVER_SWITCHES = (
    *("--enable-log-requests", "--disable-log-requests", "--enable-log-outputs"),
    *("--disable-uvicorn-access-log", "--disable-fastapi-docs", "--log-error-stack"),
    "--disable-frontend-multiprocessing",
    "--enable-prompt-tokens-details",  # A reply's usage always has them.
)
_IDLE_SERVER_FLAGS = "--uvicorn-log-level", "--max-log-len", "--api-server-count"


def add_flags(parser: argparse.ArgumentParser) -> None:
    EngineArgs.add_cli_args(parser)
    options.add_request_names(parser)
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
    meaning = "let whoever has a key load adapters and put the engine to sleep"
    group.add_argument("--enable-admin-routes", action="store_true", help=meaning)
    for flag in _IDLE_SERVER_SWITCHES:
        group.add_argument(flag, action=argparse.BooleanOptionalAction, help=argparse.SUPPRESS)
    for flag in *_IDLE_SERVER_FLAGS, "--config":
        group.add_argument(flag, help=argparse.SUPPRESS)
    group.add_argument("--chat-template-content-format", choices=["auto"], help=argparse.SUPPRESS)


def run(args: argparse.Namespace, settings: EngineArgs) -> None:
    from jaxllm.batch.adapters import declared
    from jaxllm.server.running import Settings, run_command  # Late, as it needs the extra.

    adapters = list(declared(args.lora_modules).values())
    settings.enable_lora |= bool(adapters)
    own = args.host, args.port, args.api_key, adapters, args.max_body_bytes, args.max_pending
    access = args.allowed_hosts, args.enable_admin_routes
    run_command(settings, Settings(*own, *access), quiet=args.quiet)
