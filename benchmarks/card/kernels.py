"""Compares one kernel with NumPy, with NaN in all that it must not read."""

import dataclasses
from collections.abc import Iterator

from benchmarks.card.machine import (
    HEADS,
    SPECIAL_LAYERS,
    Machine,
    attention_spec,
    delta_nets,
    expert_kernel,
)
from benchmarks.card.quantised import LAYOUTS
from benchmarks.card.report import Result
from jaxllm.runner.kernels.backends import candidates, cutoff_for, lora_product_for
from pallas_kernels.attention import reference as attention_reference
from pallas_kernels.attention.float8 import E4M3, E5M2
from pallas_kernels.cutoff import reference as cutoff_reference
from pallas_kernels.delta_net import reference as delta_net_reference
from pallas_kernels.experts import reference as experts_reference
from pallas_kernels.lora import reference as lora_reference

Errors = Iterator[tuple[str, float, float]]  # Each case's name, its error and its tolerance.

# The layers that are also checked with an 8-bit KV cache. `--small` takes only the first.
_FLOAT8_LAYERS = ("qwen2.5-0.5b", E5M2), ("llama-3.1-8b", E4M3), ("gemma-4 full", E4M3)
_SHARING = [(1, 700), (2, 650), (1, 641), (1, 660), (5, 300), (1, 270), (1, 9)]
_SHARED_PAGES = [0, 40, 40, 40, 0, 16, 0]  # Those in common with the sequence before.


def check(machine: Machine, kernel: str) -> Iterator[Result]:
    """Yields a kernel's error on every case, and only then exits if any was wrong."""
    kind, name = kernel.split("/")
    kinds = {
        "attention": _attention,
        "adapters": _adapters,
        "cutoff": _cutoff,
        "experts": _experts,
        "quantised": _quantised,
        "delta_net": _delta_net,
    }
    wrong = []
    for case, error, tolerance in kinds[kind](machine, name):
        yield {"case": case, "error": error, "tolerance": tolerance}
        if not error < tolerance:
            wrong.append(case)
    if wrong:
        raise SystemExit(f"{kernel} is wrong for {'; '.join(wrong)}.")


def _attention(machine: Machine, name: str) -> Errors:
    seqs = [(1, 1500), (1, 1), (70, 70), (37, 900), (1, 16), (1, 17)]
    steps = {128: seqs} if machine.small else {128: seqs, 1024: [*seqs, (600, 700)]}
    steps |= {16: [(1, length) for _, length in seqs]}
    few = {16: steps[16], 1024: [(1, 300), (150, 200)]}
    usual = [(shape, None) for shape in (HEADS if machine.small else HEADS | SPECIAL_LAYERS)]
    for shape, cache_dtype in *usual, *(_FLOAT8_LAYERS[:1] if machine.small else _FLOAT8_LAYERS):
        spec = dataclasses.replace(attention_spec(shape, machine.dtype), cache_dtype=cache_dtype)
        label = f"{shape}, {cache_dtype}" if cache_dtype else shape
        its_steps = steps if machine.small or (shape in HEADS and not cache_dtype) else few
        if backend := candidates(spec, machine.hardware).get(name):
            for tokens, its_seqs in its_steps.items():
                case = attention_reference.Case.random(spec, its_seqs, tokens)
                tolerance = attention_reference.TOLERANCE[machine.dtype]
                yield f"{label}, {tokens} tokens", case.error(backend), tolerance
            if its_steps is steps:
                case = attention_reference.Case.random(spec, _SHARING, 32, _SHARED_PAGES)
                yield f"{label}, drafts and shared prefixes", case.error(backend), tolerance


def _adapters(machine: Machine, name: str) -> Errors:
    product = lora_product_for(name, 4, machine.hardware, machine.dtype)
    for tokens in 16, 1024:
        slots = [-1, *[0] * (tokens // 2), 3, 3, 3]
        error = lora_reference.error(
            product, slots, tokens, machine.dtype, 16, *lora_reference.EVEN_SIZES
        )
        yield f"{tokens} tokens", error, lora_reference.TOLERANCE[machine.dtype]
        error = lora_reference.expert_error(product, slots, tokens, machine.dtype, 16)
        yield f"{tokens} tokens on experts", error, lora_reference.TOLERANCE[machine.dtype]


def _experts(machine: Machine, name: str) -> Errors:
    product = expert_kernel(machine.hardware, machine.dtype)
    assert product
    for tokens, outputs in (2, 512), (64, 512), (2048, 512), (2048, 192):
        error = experts_reference.error(product, tokens, machine.dtype, 32, 8, 1024, outputs)
        yield f"{tokens} tokens, {outputs} outputs", error, experts_reference.TOLERANCE
    for case, error in experts_reference.errors(product, machine.dtype):
        yield case, error, experts_reference.TOLERANCE
    for case, error in experts_reference.gated_errors(product, machine.dtype):
        yield f"one gated matrix, {case}", error, experts_reference.TOLERANCE


def _quantised(machine: Machine, name: str) -> Errors:
    product = expert_kernel(machine.hardware, machine.dtype)
    assert product
    for kind, layout in LAYOUTS.items():
        experts = kind in ("awq and gptq", "mxfp4", "nvfp4")
        errors = experts_reference.quantised_errors(product, layout, machine.dtype, experts=experts)
        yield from ((f"{kind}, {case}", e, experts_reference.TOLERANCE) for case, e in errors)


def _delta_net(machine: Machine, name: str) -> Errors:
    net = delta_nets(machine.hardware, small=machine.small)[name]
    for tokens in (4,) if machine.small else (16, 256):
        error = delta_net_reference.error(net, tokens, machine.dtype)
        yield f"{tokens} tokens", error, delta_net_reference.tolerance(net, machine.dtype)


def _cutoff(machine: Machine, name: str) -> Errors:
    cutoff = cutoff_for(name, machine.hardware)
    assert cutoff
    for vocab in 20000, 151936:
        error = cutoff_reference.CutoffCase.random(12, vocab).error(cutoff)
        yield f"{vocab} logits", error, cutoff_reference.TOLERANCE
