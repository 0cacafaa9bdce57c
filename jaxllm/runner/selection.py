"""Chooses an engine's kernels among those that pass their checks.

Each is checked by itself, so one that is absent or wrong costs only its own speed.
"""

import dataclasses
import logging
from collections.abc import Mapping
from pathlib import Path

import jax

from jaxllm.errors import invalid
from jaxllm.models.context import KVSpec
from jaxllm.runner import autotune, backends
from jaxllm.runner.checks import (
    AttentionCheck,
    Check,
    CutoffCheck,
    DeltaNetCheck,
    ExpertCheck,
    ProductCheck,
    QuantisedCheck,
)
from jaxllm.runner.memory import MemoryFootprint
from jaxllm.sampling.sampler import Cutoff
from pallas_kernels.attention import AttentionSpec, PagedAttention
from pallas_kernels.attention.ordered import xla_attention
from pallas_kernels.attention.phased import PhasedAttention
from pallas_kernels.delta_net import DeltaNet
from pallas_kernels.experts import ExpertProduct
from pallas_kernels.lora import GroupedProduct

logger = logging.getLogger(__name__)

_UNCHECKED = "xla", "native", "interpret"  # The native kernels check themselves when they load.
_CLEAR_WIN = 0.95  # The first candidate gives way only beyond the noise of the timing.


@dataclasses.dataclass(frozen=True)
class Kernels:
    """The kernels that one engine runs."""

    attentions: Mapping[KVSpec, PagedAttention]
    names: tuple[str, ...]  # The names of those attention backends.
    cutoff: Cutoff
    product: GroupedProduct | None  # None without adapters.
    expert_product: ExpertProduct | None = None  # None where XLA or the native kernels serve.
    delta_net: DeltaNet | None = None  # None without recurrent layers.


def choose_kernels(
    name: str,
    specs: Mapping[KVSpec, AttentionSpec],
    footprint: MemoryFootprint,
    device: jax.Device,
    folder: Path | None,
) -> Kernels:
    """Resolves `attention_backend`. Kernels that fail give way, with one warning for them all.

    It raises if the attention that fails was asked for by name. Verdicts are kept in `folder`.
    """
    hardware, layout = footprint.hardware, footprint.layout
    offers = {spec: _offers(name, spec, footprint, device) for spec in specs.values()}
    cutoff = backends.cutoff_for(name, hardware)
    product = backends.product_for(name, layout.slots, hardware) if layout else None
    fallback = backends.product_for("xla", layout.slots, hardware) if layout else None
    experts = backends.expert_product_for(name, footprint.model, hardware)
    net, plain_net = backends.delta_net_for(name, footprint), footprint.plain_delta_net
    checks: dict[tuple[str, AttentionSpec | None], Check] = {
        (its_name, spec): AttentionCheck(attention, footprint.limits.token_buckets[-1])
        for spec, offer in offers.items()
        for its_name, attention in offer.items()
        if its_name not in _UNCHECKED
    }
    if cutoff and name not in _UNCHECKED:
        checks["top-k and top-p", None] = CutoffCheck(cutoff)
    if layout and product and product != fallback and name not in _UNCHECKED:
        checks["adapter", None] = ProductCheck(product, layout.rank, layout.dtype)
    if experts and name not in _UNCHECKED:
        dtype, has_experts = footprint.spec.dtype, bool(footprint.model.experts)
        if has_experts:
            checks["experts", None] = ExpertCheck(experts, dtype)
        if layouts := tuple(backends.quantised_layouts(footprint.model)):
            checks["quantised weights", None] = QuantisedCheck(experts, layouts, dtype, has_experts)
    if net and net != plain_net and name not in _UNCHECKED:
        checks["recurrent layers", None] = DeltaNetCheck(net, footprint.spec.dtype)
    verdicts = dict(zip(checks, autotune.verdicts([*checks.values()], device, folder), strict=True))
    for key in verdicts:
        # A kernel that the user named is checked in this process if a child could not check it.
        if key[0] == name and not verdicts[key].lasting:
            with jax.default_device(device):
                verdicts[key] = autotune.run_here(checks[key])
    failed = {kernel: each for (kernel, _), each in verdicts.items() if each.problem}
    if name in failed:
        problem = _describe({name: failed[name]}, device)
        raise RuntimeError(f"{problem} Pass attention_backend='auto' or 'xla'.")

    attentions, names = {}, set[str]()
    for spec, offer in offers.items():
        tried = {kernel: each for (kernel, its), each in verdicts.items() if its == spec}
        picks = _fastest(offer, tried) if tried else [next(iter(offer.items()))]
        picks = picks or [("xla", xla_attention(spec, hardware.is_gpu))]
        (_, decode), (_, prefill) = picks[0], picks[-1]
        # Of a card's kernels, only this one reads a shared prefix once.
        passed = "mosaic" in tried and not tried["mosaic"].problem
        sharing = offer["mosaic"] if passed and picks[0][0] != "mosaic" else None
        is_plain = decode == prefill and not sharing
        attentions[spec] = decode if is_plain else PhasedAttention(spec, decode, prefill, sharing)
        names |= {its_name for its_name, _ in picks}
    if "xla" in names and len(names) > 1 and len(footprint.limits.windows) > 1:
        # KV cache groups share arrays, and XLA lays its pages out unlike the kernels.
        attentions = {spec: xla_attention(spec, hardware.is_gpu) for spec in offers}
        names = {"xla"}
    if failed:
        slower = "Using the slower XLA path" if "xla" in names else "Going on without them"
        logger.warning("%s %s.", _describe(failed, device), slower)
    return Kernels(
        {kind: attentions[spec] for kind, spec in specs.items()},
        tuple(sorted(names)),
        None if "top-k and top-p" in failed else cutoff,
        fallback if "adapter" in failed else product,
        None if failed.keys() & {"experts", "quantised weights"} else experts,
        plain_net if "recurrent layers" in failed else net,
    )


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
    offer: Mapping[str, PagedAttention], verdicts: Mapping[str, autotune.Verdict]
) -> list[tuple[str, PagedAttention]]:
    """Picks a backend's name and its variant for each bucket that was timed, if any passed."""
    passed = {name: verdict.timings for name, verdict in verdicts.items() if not verdict.problem}
    picks = []
    for timings in zip(*passed.values(), strict=True):
        times = {
            (name, variant): seconds
            for name, its_timings in zip(passed, timings, strict=True)
            for variant, seconds in zip(offer[name].variants(), its_timings, strict=True)
            if seconds is not None
        }
        logger.debug("Seconds for each candidate: %s", times)
        first = next(iter(times))
        # In a fixed order, the bits of a result must not depend on the luck of a timing.
        times[first] *= 0 if first[1].spec.fixed_order else _CLEAR_WIN
        picks.append(min(times, key=times.__getitem__))
    return picks


def _describe(failed: Mapping[str, autotune.Verdict], device: jax.Device) -> str:
    problems = "; ".join(f"{name}: {verdict.problem}" for name, verdict in failed.items())
    files = " ".join(str(verdict.file) for verdict in failed.values() if verdict.file)
    again = f" To check again, delete {files}." if files else ""
    return f"Some kernels did not pass their check on {device.device_kind} ({problems}).{again}"
