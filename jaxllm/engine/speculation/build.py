"""Starts an engine's speculator, and any model that drafts for it."""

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


def start_speculator(
    speculation: Speculation,
    target: ModelRunner,
    tokenizer: Any,
    kernels: NativeKernels | None,
    notices: Notices,
) -> Speculator | None:
    """Returns the speculator for a model runner, or None after a warning that it cannot start."""
    config, cost = speculation.config, StepCost(target)
    proposer: Proposer = NgramProposer(config.prompt_lookup)
    if speculation.drafter:
        if not target.memory_plan.drafter:
            return None  # The memory plan has warned that it does not fit.
        try:
            runner = build.start_drafter(speculation, target, kernels, notices)
        except DRAFTER_ERRORS as error:
            warn_of_no_speculation(error)
            target.head_layers = ()
            return None
        if isinstance(runner, HeadRunner):
            proposer = (ChainProposer if runner.model.mask_token is None else BlockProposer)(runner)
        else:
            proposer = DraftModelProposer(runner, cost, target.store.skeleton.dimensions.vocab)
    return Speculator(config, proposer, cost, tokenizer)
