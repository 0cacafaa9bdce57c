"""Compiles the real step for cards, on a machine with none, and prints what it would cost.

    JAX_PLATFORMS=cpu python -m benchmarks.compile_report

Nothing runs and nothing is tuned, so this says nothing about speed.
"""

import dataclasses
import functools
import math
import re
import tempfile
from collections.abc import Mapping
from typing import Any

import jax

from benchmarks.cross_compile import Build, Usage, cards, compile_for
from benchmarks.shapes import write_config
from jaxllm import EngineArgs
from jaxllm.engine.description import describe_model
from jaxllm.engine.sizing import Sizing
from jaxllm.memory_plan import MemoryPlan
from jaxllm.models.base import Dimensions
from jaxllm.models.placement import Placement
from jaxllm.models.sharding import shard
from jaxllm.runner import step
from jaxllm.runner.backends import candidates, cutoff_for, product_for
from jaxllm.runner.hardware import CARDS, Hardware
from jaxllm.runner.packing import DRAW_WORDS
from jaxllm.sampling import settings

MODELS = {"h100": "llama-3.1-8b", "a100": "llama-3.1-8b", "l4": "qwen2.5-3b", "t4": "qwen2.5-3b"}
_PAGES = 8191  # A prime, so that nothing else has the size of the pool.


def hardware_of(target: str) -> Hardware:
    return CARDS[target][0]


def _ints(*shape: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, "int32")


@dataclasses.dataclass(frozen=True)
class Forward:
    """The forward pass of one model, compiled for one card and one token bucket."""

    build: Build
    tokens: int
    dimensions: Dimensions
    weights: step.Weights  # One shard's, as is the cache.
    cache: step.Cache
    structure: step.Structure
    plan: MemoryPlan  # Of an engine whose largest bucket this is.

    @classmethod
    def compile(
        cls,
        target: str,
        shape: str,
        tokens: int,
        slots: int = 0,
        settings: Mapping[str, Any] | None = None,
        taps: tuple[int, ...] = (),
        **changes: Any,
    ) -> "Forward":
        """`settings` are the engine's, and `changes` go to the model's configuration."""
        hardware = hardware_of(target)
        sizes: dict[str, Any] = {
            "max_num_batched_tokens": tokens,
            "num_gpu_blocks_override": _PAGES,
        }
        sizes |= {"enable_lora": bool(slots), "max_loras": slots or 1, **(settings or {})}
        with tempfile.TemporaryDirectory() as folder:
            args = EngineArgs(write_config(shape, folder, **changes), **sizes)
            config, model = describe_model(args, hardware)
        shards = args.tensor_parallel_size
        placement = Placement(cards(target, shards), shards)
        footprint, plan = Sizing(args, config, model, shards, hardware, None).settle()
        spec, seqs, tokens = footprint.spec, plan.max_num_seqs, plan.max_num_batched_tokens
        attentions = {}
        for window in {layer.window for layer in model.layers}:
            found = candidates(dataclasses.replace(spec, window=window), hardware, mosaic=False)
            attentions[window] = next(iter(found.values())).attention
        product = product_for("auto", slots, hardware) if slots else None
        structure, weights = step.split_model(
            shard(model, shards, fixed_order=args.batch_invariant).part,
            attentions,
            product,
            placement,
        )
        if footprint.layout:
            weights = weights._replace(adapters=footprint.layout.types())
        pools: list[Any] = structure.pools(_PAGES)
        cache = step.Cache(pools, _ints(seqs, footprint.limits.pages_per_seq))  # type: ignore[arg-type]
        stacked = functools.partial(jax.tree.map, placement.stacked_type)
        build = compile_for(
            target,
            functools.partial(step.forward_function(structure), tokens, taps),
            *(
                stacked(weights),
                cache._replace(pools=stacked(pools)),
                _ints(seqs),
                _ints(structure.packing(tokens).size),
            ),
            donate_argnums=(1,),
            compiler_options=step.GPU_COMPILER_OPTIONS,
            mesh=placement.mesh,
        )
        return cls(build, tokens, model.dimensions, weights, cache, structure, plan)

    def large_copies(self) -> list[str]:
        """Copies, transposes and conversions whose result is shaped like the pool or a matrix."""
        matrices = {a.shape: a for a in jax.tree.leaves(self.weights) if a.ndim == 2}
        # An activation can have a matrix's size, and even its shape if it starts with the tokens.
        found = [
            op
            for (rows, columns), matrix in matrices.items()
            for op in self.build.copies_of(matrix)
            if re.match(rf"\w+\[(?!({self.tokens}|{2 * self.tokens}),)({rows}|{columns}),\d+\]", op)
        ]
        return found + self.build.copies_of(self.cache.pools[0])

    def usage(self) -> dict[str, Usage]:
        """Of each Pallas kernel."""
        first = {
            re.sub(r"_+\d+$", "", name): name
            for name in self.build.ptx
            if re.search("attention|lora", name)
        }
        return {kind: self.build.usage(name) for kind, name in first.items()}


@dataclasses.dataclass(frozen=True)
class Sampler:
    """One sampler program, compiled for one card."""

    build: Build
    logits: jax.ShapeDtypeStruct

    @classmethod
    def compile(cls, target: str, rows: int, vocab: int, mode: settings.Mode) -> "Sampler":
        logits = jax.ShapeDtypeStruct((rows, vocab), "float32")
        draw = functools.partial(step.draw, mode, cutoff=cutoff_for("auto", hardware_of(target)))
        draws = _ints(rows, DRAW_WORDS + settings.WORDS)
        return cls(compile_for(target, draw, logits, draws, _ints(rows)), logits)

    @property
    def passes(self) -> int:
        """Launches that read a whole array of the logits' size.

        The cut-off kernel counts as four: it reads a row twice for each of two filters.
        """
        entry = self.build.hlo[self.build.hlo.index("\nENTRY") :]
        lines = re.findall(r"^\s*(?:ROOT )?(%\S+) = (.*?) ([\w-]+)\((%.*?)\)(.*)", entry, re.M)
        large = set(re.findall(r"(%\S+) = f32\[\d+,\d+\]\S* parameter", entry))
        for name, result, *_ in lines:
            shape = re.match(r"\w+\[([\d,]+)\]", result)
            if shape and math.prod(map(int, shape[1].split(","))) >= self.logits.size:
                large.add(name)
        return sum(
            4 if kind == "custom-call" else 1
            for _, _, kind, operands, _ in lines
            if kind in ("fusion", "custom-call") and large & set(re.findall(r"%[\w.-]+", operands))
        )


def describe(build: Build) -> str:
    spilled = [name for name in build.ptx if build.usage(name).spill_bytes]
    return (
        f"{build.temporary_bytes / 2**20:.0f} MiB of temporaries, {len(spilled)} kernels spill, "
        f"{'sorts' if build.sorts else 'no sort'}, "
        f"{'can' if build.is_capturable else 'cannot'} be a CUDA graph"
    )


def main() -> None:
    for target, shape in MODELS.items():
        hardware = hardware_of(target)
        for tokens in (64, hardware.default_token_budget):
            forward = Forward.compile(target, shape, tokens)
            build, layers = forward.build, len(forward.cache.pools)
            print(f"{target}, {shape}, {tokens} tokens: {describe(build)}")
            print(f"    {build.launches / layers:.1f} launches a layer")
            print(f"    {len(forward.large_copies())} copies of the pool or of a weight")
            for name, usage in forward.usage().items():
                print(f"    {name}: {usage.registers} registers, {usage.spill_bytes} bytes spilled")
        for mode in settings.Mode:
            sampler = Sampler.compile(target, 256, forward.dimensions.vocab, mode)
            print(f"{target}, sampler, {mode.name.lower()}: {describe(sampler.build)}")
            print(f"    {sampler.passes} passes over the logits", flush=True)


if __name__ == "__main__":
    main()
