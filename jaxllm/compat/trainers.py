"""Gives trainers the private parts of vLLM through which they hand over weights."""

import types
from typing import Any, NoReturn

from jaxllm.errors import VLLMValidationError


def add_model_executor(engine_class: type) -> None:
    """Adds the path `model_executor.driver_worker.model_runner.model` to `LLMEngine`."""
    if not hasattr(engine_class, "model_executor"):
        engine_class.model_executor = property(_model_executor)  # type: ignore[attr-defined]


def _model_executor(engine: Any) -> Any:
    def load_weights(weights: Any) -> set[str]:
        engine.update_weights(tensors := dict(weights))
        return set(tensors)

    found = types.SimpleNamespace(load_weights=load_weights)
    for name in "model", "model_runner", "driver_worker":
        found = types.SimpleNamespace(**{name: found})
    return found


def _needs_a_server(*args: Any, **options: Any) -> NoReturn:
    raise VLLMValidationError(
        "jaxllm takes weights only within its own process. In TRL, set vllm_mode='colocate'.",
        parameter="vllm_mode",
    )


# TRL imports these in every mode, and calls them only to send weights to a vLLM server.
get_ip = get_open_port = trainer_init = packed_nccl_broadcast_producer = _needs_a_server
