"""Compiles the real step for cards, on a machine with none, and prints what it would cost.

    JAX_PLATFORMS=cpu python -m benchmarks.compile_report

Nothing runs and nothing is tuned, so this says nothing about speed.
"""

import dataclasses
import functools
import re
import tempfile
from typing import Any

import jax

from benchmarks.cross_compile import TARGETS, Build, Usage, compile_for
from benchmarks.shapes import write_config
from jaxllm import EngineArgs
from jaxllm.engine.startup import attention_spec, describe_model
from jaxllm.models.decoder import Dimensions
from jaxllm.runner import step
from jaxllm.runner.backends import candidates
from jaxllm.runner.hardware import Hardware
from jaxllm.runner.packing import DRAW_WORDS, Packing
from jaxllm.sampling import settings

MODELS = {"h100": "llama-3.1-8b", "a100": "llama-3.1-8b", "l4": "qwen2.5-3b", "t4": "qwen2.5-3b"}
_PAGES = 8192


def hardware_of(target: str) -> Hardware:
    return Hardware(TARGETS[target].sm, TARGETS[target].cores)


def _ints(*shape: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, "int32")


def launches(build: Build) -> int:
    return len(re.findall(r"^\s*(?:\d+: )?k(?!CommandBuffer|Sequential)[A-Z]", build.thunks, re.M))


@dataclasses.dataclass(frozen=True)
class Forward:
    """The forward pass of one model, compiled for one card and one token bucket."""

    build: Build
    dimensions: Dimensions
    weights: step.Weights
    cache: step.Cache

    @classmethod
    def compile(cls, target: str, shape: str, tokens: int, **changes: Any) -> "Forward":
        hardware = hardware_of(target)
        dtype, seqs = hardware.fast_dtype(None), hardware.default_max_seqs
        with tempfile.TemporaryDirectory() as folder:
            _, model = describe_model(
                EngineArgs(write_config(shape, folder, **changes), dtype=dtype)
            )
        spec = attention_spec(model.dimensions, dtype, 16, seqs)
        attention = next(iter(candidates(spec, hardware).values()))
        structure, weights = step.split_model(model)
        pools: list[Any] = [attention.pool_type(_PAGES)] * len(model.layers)
        cache = step.Cache(pools, _ints(seqs, model.dimensions.context // 16))  # type: ignore[arg-type]
        build = compile_for(
            target,
            functools.partial(step.forward_function(structure, attention), tokens),
            *(weights, cache, _ints(seqs), _ints(Packing(attention, tokens).size)),
            donate_argnums=(1,),
            compiler_options=step.GPU_COMPILER_OPTIONS,
        )
        return cls(build, model.dimensions, weights, cache)

    @property
    def memory(self) -> Any:
        return self.build.compiled.memory_analysis()

    def usage(self) -> dict[str, Usage]:
        """Of each attention kernel."""
        first = {
            re.sub(r"_+\d+$", "", name): name for name in self.build.ptx if "attention" in name
        }
        return {kind: self.build.usage(name) for kind, name in first.items()}


def compile_sampler(target: str, rows: int, vocab: int, mode: settings.Mode) -> Build:
    logits = jax.ShapeDtypeStruct((rows, vocab), "float32")
    draws = _ints(rows, DRAW_WORDS + settings.WORDS)
    return compile_for(target, functools.partial(step.draw, mode), logits, draws, _ints(rows))


def main() -> None:
    for target, shape in MODELS.items():
        for tokens in (64, hardware_of(target).default_token_budget):
            forward = Forward.compile(target, shape, tokens)
            build, layers = forward.build, len(forward.cache.pools)
            print(
                f"{target} {shape} {tokens} tokens: {launches(build) / layers:.1f} launches a layer, "
                f"{forward.memory.temp_size_in_bytes / 2**20:.0f} MiB of temporaries, "
                f"{len(build.copies_of(forward.cache.pools[0]))} copies of the pool",
                flush=True,
            )
            for name, usage in forward.usage().items():
                print(f"    {name}: {usage.registers} registers, {usage.spill_bytes} bytes spilled")


if __name__ == "__main__":
    main()
