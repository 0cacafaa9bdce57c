"""Compiles the program of a burst in the background, once an engine has shown that it needs it.

Each such program holds the whole model, and there is one for every `BurstShape`. So none is
compiled at the start. Until one is ready, the same steps run through the programs of single steps.
"""

import collections
import logging
from collections.abc import Callable
from typing import Any

import jax

from jaxllm.runner.compilation.precompiler import Precompiler
from jaxllm.runner.step.bursts import BurstShape
from jaxllm.runner.step.programs import Programs

logger = logging.getLogger(__name__)

STEPS_BEFORE_COMPILING = 64  # A shape that is used for fewer steps would not repay its program.


class BurstCompiler:
    """Knows which bursts have a program, and counts the steps of those that have none."""

    def __init__(self, programs: Programs, precompiler: Precompiler, temporaries: int) -> None:
        """Takes the bytes that the memory plan allows for a program's temporary arrays."""
        self._programs, self._precompiler, self._temporaries = programs, precompiler, temporaries
        self.ready: set[BurstShape] = set()
        self._steps: collections.Counter[BurstShape] = collections.Counter()

    def count(self, shape: BurstShape, steps: int, arguments: Callable[[], Any]) -> None:
        """Records steps that lacked a program. `arguments` gives those that it would take."""
        before = self._steps[shape]
        self._steps[shape] += steps
        if before < STEPS_BEFORE_COMPILING <= before + steps:
            types = jax.tree.map(_type_of, arguments())  # The thread must keep no array alive.

            def compile_here() -> list[jax.stages.Lowered]:
                self.compile(shape, types)
                return []  # That leaves the precompiler nothing to compile itself.

            self._precompiler.start([compile_here])

    def compile(self, shape: BurstShape, arguments: Any) -> None:
        """Compiles a program, which is then ready unless it would outgrow the memory plan."""
        memory = self._programs.lower_burst(shape, *arguments).compile().memory_analysis()
        if memory and memory.temp_size_in_bytes > self._temporaries:
            logger.debug(
                "A burst needs %d bytes, so its steps run singly.", memory.temp_size_in_bytes
            )
        else:
            self.ready.add(shape)


def _type_of(array: Any) -> Any:
    if not isinstance(array, jax.Array):
        return array
    return jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=array.sharding)
