"""Starts an engine's speculator, and any model that drafts for it."""

from collections.abc import Sequence
from typing import Any

from jaxllm._utils.notices import Notices
from jaxllm.engine.speculation.draft_model import DraftModelProposer
from jaxllm.engine.speculation.heads import BlockProposer, ChainProposer
from jaxllm.engine.speculation.ngram import NgramProposer
from jaxllm.engine.speculation.proposer import Proposer
from jaxllm.engine.speculation.speculator import Speculator
from jaxllm.engine.speculative_config import warn_of_no_speculation
from jaxllm.engine.startup import build
from jaxllm.engine.startup.drafter import DRAFTER_ERRORS, Speculation
from jaxllm.runner.cost import StepCost
from jaxllm.runner.head_runner import HeadRunner
from jaxllm.runner.kernels.native import NativeKernels
from jaxllm.runner.model_runner import ModelRunner


def start_speculators(
    speculation: Speculation,
    targets: list[ModelRunner],
    tokenizer: Any,
    kernels: NativeKernels | None,
    notices: Notices,
) -> list[Speculator]:
    """Returns each replica's speculator, or none after a warning that they cannot start."""
    drafters: Sequence[ModelRunner | None] = [None] * len(targets)
    if speculation.drafter:
        if not targets[0].memory_plan.drafter:
            return []  # The memory plan has warned that it does not fit.
        try:
            drafters = build.start_drafters(speculation, targets, kernels, notices)
        except DRAFTER_ERRORS as error:
            warn_of_no_speculation(error)
            for target in targets:
                target.head_layers = ()
            return []
    pairs = zip(targets, drafters, strict=True)
    return [_speculator(speculation, *pair, tokenizer) for pair in pairs]


def _speculator(
    speculation: Speculation, target: ModelRunner, drafter: ModelRunner | None, tokenizer: Any
) -> Speculator:
    config, cost = speculation.config, StepCost(target)
    proposer: Proposer = NgramProposer(config.prompt_lookup)
    if isinstance(drafter, HeadRunner):
        proposer = (ChainProposer if drafter.model.mask_token is None else BlockProposer)(drafter)
    elif drafter:
        proposer = DraftModelProposer(drafter, cost, target.store.skeleton.dimensions.vocab)
    return Speculator(config, proposer, cost, tokenizer)
