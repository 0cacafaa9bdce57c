"""Reads the arrays that users pass, whichever library made them."""

import sys
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from jaxllm.errors import VLLMValidationError


def check_floats(name: str, tensor: Any) -> None:
    """Raises unless the tensor is a live array of floats. It does not read the values."""
    kind = str(getattr(tensor, "dtype", type(tensor).__name__)).removeprefix("torch.")
    problem = None
    if kind not in ("float64", "float32", "float16", "bfloat16") or not hasattr(tensor, "shape"):
        problem = f"is of type {kind}. Give an array of floats"
    elif getattr(tensor, "is_meta", False) or not hasattr(tensor, "__array__"):
        problem = "has no values"
    elif hasattr(tensor, "is_deleted") and tensor.is_deleted():
        problem = "was deleted or donated. Give the array that replaced it"
    if problem:
        raise VLLMValidationError(f"Tensor {name} {problem}.", parameter=name)


def is_traced(value: Any) -> bool:
    """Returns whether a value stands for an array inside `jax.grad` or `jax.jit`."""
    jax = sys.modules.get("jax")
    return jax is not None and isinstance(value, jax.core.Tracer)


def on_host(tensor: Any) -> NDArray[Any]:
    """Returns the tensor as a NumPy array, which may share the tensor's memory."""
    if hasattr(tensor, "detach"):  # NumPy cannot read a torch tensor in bfloat16 directly.
        tensor = tensor.detach().cpu()
        if str(tensor.dtype) == "torch.bfloat16":
            return np.asarray(tensor.float()).astype(ml_dtypes.bfloat16)
    return np.asarray(tensor)


def finite_floats(name: str, values: Any) -> NDArray[np.float32]:
    """Returns a float32 copy of an array or a list of numbers. Raises unless all are finite."""
    try:
        array = on_host(values)
    except (ValueError, RuntimeError, NotImplementedError) as error:
        raise VLLMValidationError(f"{name} cannot be read: {error}", parameter=name) from error
    if array.dtype.kind not in "fiu" and array.dtype != ml_dtypes.bfloat16:
        message = f"{name} is of type {array.dtype}. Give an array of floats."
        raise VLLMValidationError(message, parameter=name)
    with np.errstate(over="ignore"):
        copy = np.array(array, np.float32, order="C")
    if not (finite := np.isfinite(copy)).all():
        place = np.argwhere(~finite)[0].tolist()
        message = f"{name} has {array[*place]} at {place}. It must hold finite float32 numbers."
        raise VLLMValidationError(message, parameter=name)
    return copy
