"""Has XLA compile the tests' CPU programs without tuning their machine code.

Most of those programs are tiny and run a few times, so compiling was most of the tests' time. This
takes a fifth as long. XLA still simplifies, fuses and allocates, but the bits of a sum may differ,
and long loops are slower. These get the compiler as users have it:

- tests marked `optimised`, `release` or `gpu`, and programs for cards
- tests that use a shared real model, whose vocabulary makes for long loops
- every JAX but the oldest, so `make test-newest`, `test-middle` and `test-cards`
- any run with OPTIMISED=1, such as `make test-xla`
"""

import os

import jax
from jax._src import compiler  # JAX has no public way to give options to every compilation.

_OPTIONS = {
    "xla_backend_optimization_level": 0,
    "xla_cpu_use_fusion_emitters": False,
    "xla_cpu_parallel_codegen_split_count": 1,
}
_usual_options = compiler.get_compile_options


def _quick_options(*, backend, env_options_overrides, **others):
    if backend.platform == "cpu":
        env_options_overrides = _OPTIONS | (env_options_overrides or {})
    return _usual_options(backend=backend, env_options_overrides=env_options_overrides, **others)


def choose_for(test):
    """Sets how programs are compiled from now on, those of the test's fixtures included."""
    if jax.__version_info__ < (0, 11) and not os.environ.get("OPTIMISED"):
        marked = any(map(test.get_closest_marker, ("optimised", "release", "gpu")))
        real_model = {"gpt2", "smol"} & set(test.fixturenames)
        compiler.get_compile_options = _usual_options if marked or real_model else _quick_options
