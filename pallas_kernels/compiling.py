"""The compiler's options, which an engine's programs and the kernels' checks share."""

import functools
from collections.abc import Callable
from typing import Any

import jax

# XLA's own matrix kernels need tuning for each shape, which would take most of the start-up, so
# cuBLAS picks by its heuristics, as it does for PyTorch. Tuning would also allocate copies of the
# operands beside the KV cache, and make a result's bits depend on a timing.
COMPILER_OPTIONS: dict[str, Any] = {
    "xla_gpu_enable_triton_gemm": False,
    "xla_gpu_autotune_level": 0,
    # This pass counts an array that several layers update in place once for each update. It would
    # then recompute values to save memory that was never short, and warn that it could not.
    "xla_disable_hlo_passes": "rematerialization",
}

# A CPU ignores the options. JAX refuses them on a function that is called inside another program.
jit: Callable[..., Any] = functools.partial(jax.jit, compiler_options=COMPILER_OPTIONS)
