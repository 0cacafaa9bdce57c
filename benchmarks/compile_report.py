"""Compiles the real step for cards, on a machine with none, and prints what it would cost.

    JAX_PLATFORMS=cpu python -m benchmarks.compile_report [--without-triton] [CARD ...]
    JAX_PLATFORMS=cpu python -m benchmarks.compile_report h100 --shapes qwen3.5-9b gpt-oss-20b

Nothing runs and nothing is tuned, so this says nothing about speed.
"""

import argparse
import dataclasses
import functools
import math
import re
import sys
import tempfile
from collections.abc import Mapping
from typing import Any

import jax

from benchmarks.cross_compile import BLACKWELL, Build, Usage, cards, compile_for
from benchmarks.shapes import SHAPES, write_config
from jaxllm import EngineArgs
from jaxllm.engine.startup.model_config import describe_model
from jaxllm.engine.startup.refusal import plan_or_refuse
from jaxllm.engine.startup.sizing import Sizing
from jaxllm.memory_plan import MemoryPlan
from jaxllm.models.base import ModelDims
from jaxllm.models.loader.sharding import shard
from jaxllm.models.parallel.placement import Placement
from jaxllm.runner.compilation.blueprint import split_model
from jaxllm.runner.devices.hardware import CARDS, Hardware
from jaxllm.runner.kernels.backends import (
    candidates,
    cutoff_for,
    delta_net_for,
    grouped_matmul_for,
    lora_product_for,
)
from jaxllm.runner.kernels.selection import Kernels
from jaxllm.runner.kv_cache.arrays import KVCache, block_table_types
from jaxllm.runner.step import functions
from jaxllm.runner.step.interventions import ExtraInputs, Route, SteeringInputs
from jaxllm.runner.step.packing import DRAW_WORDS
from jaxllm.runner.step.programs import forward_function
from jaxllm.sampling import settings
from jaxllm.scheduler.interventions import FACTORS
from jaxllm.sites import Site
from pallas_kernels.compiling import COMPILER_OPTIONS

MODELS = {"h100": "llama-3.1-8b", "a100": "llama-3.1-8b", "l4": "qwen2.5-3b", "t4": "qwen2.5-3b"}
QUANTISED = {  # The `quantization_config` of each kind of checkpoint.
    "awq": {"quant_method": "awq", "bits": 4, "group_size": 128},
    "fp8": {"quant_method": "fp8", "weight_block_size": [128, 128]},
    "nf4": {"quant_method": "bitsandbytes", "bnb_4bit_quant_type": "nf4"},
    "mxfp4": {"quant_method": "mxfp4"},
    "nvfp4": {"quant_method": "modelopt", "quant_algo": "NVFP4"},
}
_PAGES = 8191  # A prime, so that nothing else has the size of the KV cache.


def hardware_of(target: str) -> Hardware:
    return CARDS[target][0]


def _model_for(target: str) -> str:
    return MODELS["h100" if target in BLACKWELL else target]


def _ints(*shape: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, "int32")


@dataclasses.dataclass(frozen=True)
class Forward:
    """The forward pass of one model, compiled for one card and one token bucket."""

    build: Build
    tokens: int
    dimensions: ModelDims
    weights: functions.Weights  # One shard's, as is the cache.
    cache: KVCache
    structure: functions.ModelStructure
    plan: MemoryPlan  # Of an engine whose largest bucket this is.

    @classmethod
    def compile(
        cls,
        target: str,
        shape: str,
        tokens: int,
        slots: int = 0,
        settings: Mapping[str, Any] | None = None,
        capture_layers: tuple[int, ...] = (),
        form: int = 0,
        shares: bool = False,
        draft_tokens: int = 0,
        steers: bool = False,
        **changes: Any,
    ) -> "Forward":
        """Compiles a step. `settings` are the engine's, and `changes` go to config.json.

        With `form`, recurrent layers take their form for steps of single tokens.
        With `shares`, it is the form for shared prefixes, where a backend has one. With `steers`,
        it takes steering vectors and prompt embeddings.
        """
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
        sizing = Sizing(args, config, model, shards, hardware, None, draft_tokens=draft_tokens)
        footprint, plan = plan_or_refuse(sizing)
        seqs, tokens = plan.max_num_seqs, plan.max_num_batched_tokens
        backends: dict[Any, Any] = {}
        for kind, spec in footprint.specs.items():
            found = candidates(spec, hardware)
            attention = found.get(args.attention_backend) or next(iter(found.values()))
            forms = attention.forms(tokens)
            backends[kind] = forms[-1 if shares else 0]
        product = lora_product_for("auto", slots, hardware, config.dtype) if slots else None
        if net := delta_net_for(args.attention_backend, footprint):
            backends[net.spec] = net.forms(tokens)[: form + 1][-1]
        matmul = grouped_matmul_for(args.attention_backend, footprint.model, hardware)
        part = shard(model, shards, fixed_order=args.batch_invariant).part
        kernels = Kernels(backends, (), None, product, matmul)
        structure, weights = split_model(part, kernels, footprint, placement)
        if footprint.layout:
            weights = weights._replace(adapters=footprint.layout.types())
        arrays: list[Any] = structure.kv_cache_types(footprint.limits.total_pages)
        tables: list[Any] = block_table_types(footprint.limits)
        cache = KVCache(arrays, tables, structure.state_types(footprint.limits.state_slots))
        stacked = functools.partial(jax.tree.map, placement.stacked_type)
        of: Any = jax.ShapeDtypeStruct
        hidden, rows = model.dimensions.hidden, footprint.limits.steering_slots
        uses = of((len(model.layers) + 1, 1, tokens), "int16")
        vectors = of((rows, footprint.model.sites.widest), "float32")
        steering = SteeringInputs(vectors, of((rows, FACTORS), "float32"), uses)
        route = Route(tuple(map(Site, capture_layers)))
        embeds = of((tokens, hidden), "float32"), of((tokens,), "bool")
        build = compile_for(
            target,
            functools.partial(forward_function(structure), tokens, route),
            *(
                stacked(weights),
                cache._replace(arrays=stacked(arrays), states=stacked(cache.states)),
                _ints(seqs),
                _ints(structure.packing(tokens).size),
                *([ExtraInputs(embeds, steering)] if steers else []),
            ),
            donate_argnums=(1,),
            compiler_options=COMPILER_OPTIONS,
            mesh=placement.mesh,
        )
        return cls(build, tokens, model.dimensions, weights, cache, structure, plan)

    def large_copies(self) -> list[str]:
        """Lists the copies, transposes and conversions of the KV cache, states or a matrix."""
        matrices = {a.shape: a for a in jax.tree.leaves(self.weights) if a.ndim == 2}
        # An activation can have a matrix's size, and even its shape if it starts with the tokens.
        found = [
            op
            for (rows, columns), matrix in matrices.items()
            for op in self.build.copies_of(matrix)
            if re.match(rf"\w+\[(?!({self.tokens}|{2 * self.tokens}),)({rows}|{columns}),\d+\]", op)
        ]
        cached = {a.shape: a for a in jax.tree.leaves((self.cache.arrays, self.cache.states))}
        return found + [op for array in cached.values() for op in self.build.copies_of(array)]

    def widened_weights(self) -> list[str]:
        """Lists the operations of XLA that read a quantised matrix's codes, and so decode them."""
        entry = self.build.hlo[self.build.hlo.index("\nENTRY") :]
        shapes = {a.shape for a in jax.tree.leaves(self.weights) if a.dtype == "uint8"}
        shape = "|".join(",".join(map(str, each)) for each in shapes) or "none"
        codes = set(re.findall(rf"(%\S+) = u8\[(?:{shape})\]", entry))
        fusions = re.findall(r"^\s*(?:ROOT )?(%\S+ = .*?) fusion\((.*?)\)", entry, re.M)
        return [op for op, operands in fusions if codes & set(re.findall(r"%[\w.-]+", operands))]

    def usage(self) -> dict[str, Usage]:
        """Returns the registers and the spills of each Pallas kernel."""
        first = {
            re.sub(r"(_mosaic_gpu_kernel)?(_+\d+)?$", "", name): name
            for name in self.build.ptx
            if re.search("attention|lora|expert|product|delta_net", name)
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
        draw = functools.partial(
            functions.draw.__wrapped__, mode, cutoff=cutoff_for("auto", hardware_of(target))
        )
        draws = _ints(rows, DRAW_WORDS + settings.WORDS)
        return cls(compile_for(target, draw, logits, draws, _ints(rows)), logits)

    @property
    def passes(self) -> int:
        """Counts the launches that read a whole array of the logits' size.

        The cut-off kernel counts as one, though it reads a row again if a filter keeps very many
        tokens. The gather of the one block that was drawn does not count.
        """
        entry = self.build.hlo[self.build.hlo.index("\nENTRY") :]
        lines = re.findall(r"^\s*(?:ROOT )?(%\S+) = (.*?) ([\w-]+)\((%.*?)\)(.*)", entry, re.M)
        large = set(re.findall(r"(%\S+) = f32\[\d+,\d+\]\S* parameter", entry))
        for name, result, *_ in lines:
            shape = re.match(r"\w+\[([\d,]+)\]", result)
            if shape and math.prod(map(int, shape[1].split(","))) >= self.logits.size:
                large.add(name)
        return sum(
            1
            for _, result, kind, operands, rest in lines
            if kind in ("fusion", "custom-call") and large & set(re.findall(r"%[\w.-]+", operands))
            if not self._only_gathers(result, rest)
        )

    def _only_gathers(self, result: str, options: str) -> bool:
        """Returns whether a launch gathers a small part of the logits, and sums nothing up."""
        shape, called = (
            re.match(r"\w+\[([\d,]+)\]", result),
            re.search(r"calls=(%[\w.-]+)", options),
        )
        if not (shape and called and "kind=kLoop" in options):
            return False
        body = self.build.hlo.split(f"\n{called[1]} (")[1].split("\n}")[0]
        small = math.prod(map(int, shape[1].split(","))) * 100 < self.logits.size
        return small and " gather(" in body and " reduce(" not in body


def describe(build: Build) -> str:
    spilled = [name for name in build.ptx if build.usage(name).spill_bytes]
    return (
        f"{build.temporary_bytes / 2**20:.0f} MiB of temporaries, {len(spilled)} kernels spill, "
        f"{'sorts' if build.sorts else 'no sort'}, "
        f"{'can' if build.is_capturable else 'cannot'} be a CUDA graph"
    )


def report_steps(
    target: str, shape: str, quantised: str | None, kv_cache_dtype: str, shares: bool
) -> None:
    settings, config = {"kv_cache_dtype": kv_cache_dtype}, QUANTISED.get(quantised or "")
    for tokens in (64,) if shares else (64, hardware_of(target).default_token_budget):
        options: dict[str, Any] = {"form": 2, "shares": shares, "quantization_config": config}
        forward = Forward.compile(target, shape, tokens, 0, settings, **options)
        build, layers = forward.build, len(forward.structure.layers)
        attention = type(forward.structure.backends[0]).__name__
        print(f"{target}, {shape}, {tokens} tokens, {attention}: {describe(build)}")
        print(f"    {build.launches / layers:.1f} launches a layer")
        print(f"    {len(forward.large_copies())} copies of the KV cache or of a weight")
        if quantised:
            print(f"    {len(forward.widened_weights())} launches of XLA decode quantised weights")
        for name, usage in forward.usage().items():
            print(
                f"    {name}: {usage.registers} registers, {usage.spill_bytes} bytes spilled",
                flush=True,
            )


def report_samplers(target: str) -> None:
    for mode in settings.Mode:
        sampler = Sampler.compile(target, 256, SHAPES[_model_for(target)]["vocab_size"], mode)
        print(f"{target}, sampler, {mode.name.lower()}: {describe(sampler.build)}")
        print(f"    {sampler.passes} passes over the logits", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    names = f"{', '.join(MODELS)}, or by itself {' or '.join(BLACKWELL)}"
    parser.add_argument("cards", nargs="*", default=list(MODELS), help=names)
    parser.add_argument("--without-triton", action="store_true", help="as on JAX 0.12.2")
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, help="report only these models")
    parser.add_argument("--quantised", choices=QUANTISED, help="the checkpoints' format")
    parser.add_argument("--kv-cache-dtype", default="auto")
    parser.add_argument("--shared-prefixes", action="store_true", help="that form of decode steps")
    args = parser.parse_args()
    if len(args.cards) > 1 and BLACKWELL.keys() & args.cards:
        parser.error(f"the cards may be {names}")
    if args.without_triton:
        sys.modules["jax.experimental.pallas.triton"] = None  # type: ignore[assignment]
    for target in args.cards:
        for shape in args.shapes or [_model_for(target)]:
            report_steps(target, shape, args.quantised, args.kv_cache_dtype, args.shared_prefixes)
        if not args.shapes:
            report_samplers(target)


if __name__ == "__main__":
    main()
