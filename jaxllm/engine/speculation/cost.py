"""Names `StepCost`, which the model runner's package defines."""

from jaxllm.runner.cost import StepCost

__all__ = ["StepCost"]
