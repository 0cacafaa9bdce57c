"""Implements `jaxllm plan`."""

import argparse

from jaxllm import EngineArgs

SUMMARY = "print the memory plan, from the configuration alone"
OPERANDS = "MODEL"


def add_flags(parser: argparse.ArgumentParser) -> None:
    cards = "t4, l4, a100, a100-80gb, h100, b200, rtx-pro-6000 (Colab's G4) or rtx-5090"
    parser.add_argument("--gpu", type=str.lower, help=f"{cards}; else here")
    EngineArgs.add_cli_args(parser)


def run(args: argparse.Namespace, settings: EngineArgs) -> None:
    from jaxllm.engine.startup.build import plan_memory

    print(plan_memory(settings, args.gpu))
