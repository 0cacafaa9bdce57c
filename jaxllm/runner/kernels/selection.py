"""Chooses an engine's kernels among those that pass their checks.

Each is checked by itself, so one that is absent or wrong costs only its own speed. The best are
then tried together, in a step.
"""

import dataclasses
import itertools
import logging
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import jax

from jaxllm.errors import invalid
from jaxllm.models.layers.context import CacheSpec, KVSpec
from jaxllm.runner.kernels import autotune, backends
from jaxllm.runner.kernels import checks as compare
from jaxllm.runner.kernels.attention_check import AttentionCheck
from jaxllm.runner.kernels.autotune import Verdict
from jaxllm.runner.kernels.checks import Check, Comparison, Timings
from jaxllm.runner.memory import MemoryFootprint
from jaxllm.runner.step.packing import Backend
from jaxllm.runner.vision.sizes import EncoderSizes
from jaxllm.sampling.sampler import Cutoff
from pallas_kernels.attention import AttentionSpec, PagedAttention
from pallas_kernels.attention.ordered import xla_attention
from pallas_kernels.attention.phased import PhasedAttention
from pallas_kernels.experts import GroupedMatmul
from pallas_kernels.lora import GroupedProduct

logger = logging.getLogger(__name__)

_UNCHECKED = "xla", "native", "interpret"  # The native kernels check themselves when they load.
_CLEAR_WIN = 0.95  # The first candidate gives way only beyond the noise of the timing.

_Key = tuple[str, AttentionSpec | None]  # A kernel's name, and for attention the layers it serves.


@dataclasses.dataclass(frozen=True)
class Kernels:
    """The kernels that one engine runs."""

    backends: Mapping[CacheSpec, Backend]
    names: tuple[str, ...]  # The names of the attention backends.
    cutoff: Cutoff = None
    lora_product: GroupedProduct | None = None  # None without adapters.
    grouped_matmul: GroupedMatmul | None = None  # None where XLA or the native kernels serve.


def choose_kernels(
    name: str,
    specs: Mapping[KVSpec, AttentionSpec],
    footprint: MemoryFootprint,
    device: jax.Device,
    folder: Path | None,
    step_check: Callable[[Kernels], Check],
) -> Kernels:
    """Resolves `attention_backend`. Kernels that fail give way, with one warning for them all.

    It raises if the attention that fails was asked for by name. Verdicts are kept in `folder`.
    """
    offered = _Offered(device, name, specs, footprint)
    checks = {} if name in _UNCHECKED else offered.checks()
    verdicts = dict(zip(checks, autotune.verdicts([*checks.values()], device, folder), strict=True))
    for key in verdicts:
        # A kernel that the user named is checked in this process if a child could not check it.
        if key[0] == name and not verdicts[key].lasting:
            with jax.default_device(device):
                verdicts[key] = autotune.run_here(checks[key])
    logger.debug("Seconds by bucket and variant: %s", {k: v.timings for k, v in verdicts.items()})
    in_a_step: dict[str, Verdict] = {}

    def step_without(dropped: Collection[str]) -> Verdict:
        check = step_check(offered.best(verdicts, dropped))
        if (key := repr(check)) not in in_a_step:
            in_a_step[key] = autotune.verdict_here(check, device, folder)
        return in_a_step[key]

    failed = {kernel: each for (kernel, _), each in verdicts.items() if each.problem}
    passed = [*dict.fromkeys(key[0] for key, each in verdicts.items() if not each.problem)]
    dropped = _to_blame(passed, step_without) if passed and name not in failed else {}
    failed |= dropped
    if name in failed:
        problem = _describe({name: failed[name]}, device)
        raise RuntimeError(f"{problem} Pass attention_backend='auto' or 'xla'.")
    kernels = offered.best(verdicts, dropped)
    if failed:
        slower = "Using the slower XLA path" if "xla" in kernels.names else "Going on without them"
        logger.warning("%s %s.", _describe(failed, device), slower)
    return kernels


def choose_tower_attention(
    name: str, sizes: EncoderSizes, device: jax.Device, folder: Path | None
) -> PagedAttention:
    """Returns a vision tower's attention: the first kernel that serves it and passes, or XLA's."""
    offer, plain = backends.candidates(sizes.spec, sizes.hardware), "xla"
    if name == "interpret":
        return backends.interpreted(sizes.spec) or offer[plain]
    # The text model's backend may not serve the tower, whose attention is not causal.
    name = name if name in offer else next(iter(offer))
    if name in _UNCHECKED or not sizes.vision.tower.layers:
        return offer[name]
    check = AttentionCheck(offer[name], sizes.buckets[-1], kv_cache_bytes=2**24)
    [verdict] = autotune.verdicts([check], device, folder)
    if not verdict.lasting:  # The engine has left a child too little memory.
        verdict = autotune.verdict_here(check, device, folder)
    if verdict.problem:
        logger.warning("%s The vision tower uses XLA.", _describe({name: verdict}, device))
        return offer[plain]
    return _fastest(offer, {name: verdict.timings})[-1][1]


def _to_blame(
    kernels: list[str], step_without: Callable[[Collection[str]], Verdict]
) -> dict[str, Verdict]:
    """Returns the fewest kernels without which the step runs, each with the step's problem.

    A step that fails on XLA too, or lacks memory, is no kernel's fault.
    """
    whole = step_without(())
    if not whole.problem:
        return {}
    if not whole.lasting or step_without(kernels).problem:
        logger.warning("The kernels could not be tried in a step (%s).", whole.problem)
        return {}
    sets = (itertools.combinations(kernels, size) for size in range(1, len(kernels) + 1))
    fewest = next(s for s in itertools.chain(*sets) if not step_without(s).problem)
    return dict.fromkeys(fewest, dataclasses.replace(whole, problem=f"in a step, {whole.problem}"))


class _Choice(NamedTuple):
    """A kernel for something other than attention."""

    kernel: Any
    fallback: Any  # It stands in if any check fails.
    checks: Mapping[str, Check]  # The keys are the names that a warning gives.


def _choices(name: str, footprint: MemoryFootprint) -> dict[str, _Choice]:
    """Lists what a device offers beside attention, by the field of `Kernels` that it fills."""
    hardware, model, dtype = footprint.hardware, footprint.model, footprint.spec.dtype
    found = {}
    if cutoff := backends.cutoff_for(name, hardware):
        found["cutoff"] = _Choice(
            cutoff, None, {"top-k and top-p": Comparison(compare.cutoff, cutoff)}
        )
    if slots := footprint.layout:
        lora, plain = (
            backends.lora_product_for(each, slots.slots, hardware, slots.dtype)
            for each in (name, "xla")
        )
        check = Comparison(compare.adapters, lora, slots.rank, slots.dtype)
        found["lora_product"] = _Choice(lora, plain, {"adapter": check})
    if matmul := backends.grouped_matmul_for(name, model, hardware):
        checks: dict[str, Check] = {"gated product": Comparison(compare.gated, matmul, dtype)}
        if model.experts:
            checks["experts"] = Comparison(compare.experts, matmul, dtype)
        if layouts := tuple(backends.quantised_layouts(model)):
            checks["quantised weights"] = Comparison(
                compare.quantised, matmul, layouts, dtype, bool(model.experts)
            )
        found["grouped_matmul"] = _Choice(matmul, None, checks)
    if net := backends.delta_net_for(name, footprint):
        checks = {"recurrent layers": Comparison(compare.delta_net, net, dtype)}
        found["backends"] = _Choice(net, footprint.plain_delta_net, checks)
    return found


class _Offered:
    """Holds the kernels that a device offers an engine, before any is checked."""

    def __init__(
        self,
        device: jax.Device,
        name: str,
        specs: Mapping[KVSpec, AttentionSpec],
        footprint: MemoryFootprint,
    ) -> None:
        self.specs, self.footprint, self.choices = specs, footprint, _choices(name, footprint)
        self.attentions = {spec: _offers(name, spec, footprint, device) for spec in specs.values()}

    def checks(self) -> dict[_Key, Check]:
        checks: dict[_Key, Check] = {
            (name, spec): AttentionCheck(attention, self.footprint.limits.token_buckets[-1])
            for spec, offer in self.attentions.items()
            for name, attention in offer.items()
            if name not in _UNCHECKED
        }
        for kernel, fallback, own in self.choices.values():
            checks |= {(name, None): check for name, check in own.items() if kernel != fallback}
        return checks

    def best(self, verdicts: Mapping[_Key, Verdict], dropped: Collection[str]) -> Kernels:
        """Returns the fastest kernels that passed and are not dropped. XLA stands in for others."""
        failed = {key for key, each in verdicts.items() if each.problem or key[0] in dropped}
        attentions, names, on_gpu = {}, set[str](), self.footprint.hardware.is_gpu
        for spec, offer in self.attentions.items():
            tried = [key for key in verdicts if key[1] == spec]
            passed = {key[0]: verdicts[key].timings for key in tried if key not in failed}
            picks = _fastest(offer, passed) if tried else [next(iter(offer.items()))]
            picks = picks or [("xla", xla_attention(spec, on_gpu))]
            (_, decode), (_, prefill) = picks[0], picks[-1]
            # Of a card's kernels, only this one reads a shared prefix once.
            sharing = offer["mosaic"] if "mosaic" in passed and picks[0][0] != "mosaic" else None
            phased = PhasedAttention(spec, decode, prefill, sharing)
            attentions[spec] = decode if decode == prefill and not sharing else phased
            names |= {its_name for its_name, _ in picks}
        if "xla" in names and len(names) > 1 and len(self.footprint.limits.windows) > 1:
            # KV cache groups share arrays, and XLA lays its pages out unlike the kernels.
            attentions = {spec: xla_attention(spec, on_gpu) for spec in self.attentions}
            names = {"xla"}
        chosen = {
            field: fallback if any((name, None) in failed for name in checks) else kernel
            for field, (kernel, fallback, checks) in self.choices.items()
        }
        by_spec: dict[CacheSpec, Backend] = {kind: attentions[s] for kind, s in self.specs.items()}
        if net := chosen.pop("backends", None):
            by_spec[net.spec] = net
        return Kernels(by_spec, tuple(sorted(names)), **chosen)


def _offers(
    name: str, spec: AttentionSpec, footprint: MemoryFootprint, device: jax.Device
) -> dict[str, PagedAttention]:
    """Lists the attention backends that the setting allows."""
    if name == "interpret" and (attention := backends.interpreted(spec)):
        return {name: attention}
    found = backends.candidates(spec, footprint.hardware)
    if name == "auto":
        return found
    if name not in found:
        where = f"{device.device_kind} with JAX {jax.__version__}"
        rule = f"be one of {['auto', *found]} for this model on {where}"
        raise invalid("attention_backend", name, rule)
    return {name: found[name]}


def _fastest(
    offer: Mapping[str, PagedAttention], passed: Mapping[str, Timings]
) -> list[tuple[str, PagedAttention]]:
    """Picks a backend's name and its variant for each bucket that was timed, if any passed."""
    picks = []
    for timings in zip(*passed.values(), strict=True):
        times = {
            (name, variant): seconds
            for name, its_timings in zip(passed, timings, strict=True)
            for variant, seconds in zip(offer[name].variants(), its_timings, strict=True)
            if seconds is not None
        }
        first = next(iter(times))
        # In a fixed order, the bits of a result must not depend on the luck of a timing.
        times[first] = 0 if first[1].spec.fixed_order else _CLEAR_WIN * times[first]
        picks.append(min(times, key=times.__getitem__))
    return picks


def _describe(failed: Mapping[str, Verdict], device: jax.Device) -> str:
    problems = "; ".join(f"{name}: {verdict.problem}" for name, verdict in failed.items())
    files = " ".join(dict.fromkeys(str(each.file) for each in failed.values() if each.file))
    again = f" To check again, delete {files}." if files else ""
    return f"Some kernels did not pass their check on {device.device_kind} ({problems}).{again}"
