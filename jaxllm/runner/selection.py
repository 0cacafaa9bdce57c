"""Chooses an engine's kernels among those that pass their checks.

Each is checked by itself, so one that is absent or wrong costs only its own speed. The best are
then tried together, in a step.
"""

import dataclasses
import itertools
import logging
from collections.abc import Callable, Collection, Mapping
from pathlib import Path

import jax

from jaxllm.errors import invalid
from jaxllm.models.context import KVSpec
from jaxllm.runner import autotune, backends
from jaxllm.runner.attention_check import AttentionCheck
from jaxllm.runner.autotune import Verdict
from jaxllm.runner.checks import (
    Check,
    CutoffCheck,
    DeltaNetCheck,
    ExpertCheck,
    ProductCheck,
    QuantisedCheck,
    Timings,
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
# These are the names of the kernels other than attention, as a warning gives them.
_CUTOFF, _ADAPTER, _EXPERTS = "top-k and top-p", "adapter", "experts"
_QUANTISED, _RECURRENT = "quantised weights", "recurrent layers"

_Key = tuple[str, AttentionSpec | None]  # A kernel's name, and for attention the layers it serves.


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
    step_check: Callable[[Kernels], Check],
) -> Kernels:
    """Resolves `attention_backend`. Kernels that fail give way, with one warning for them all.

    It raises if the attention that fails was asked for by name. Verdicts are kept in `folder`.
    """
    offered = _Offered.on(device, name, specs, footprint)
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


@dataclasses.dataclass(frozen=True)
class _Offered:
    """Holds the kernels that a device offers an engine, before any is checked."""

    specs: Mapping[KVSpec, AttentionSpec]
    footprint: MemoryFootprint
    attentions: Mapping[AttentionSpec, Mapping[str, PagedAttention]]
    cutoff: Cutoff
    product: GroupedProduct | None
    experts: ExpertProduct | None
    net: DeltaNet | None

    @classmethod
    def on(
        cls,
        device: jax.Device,
        name: str,
        specs: Mapping[KVSpec, AttentionSpec],
        footprint: MemoryFootprint,
    ) -> "_Offered":
        hardware, layout = footprint.hardware, footprint.layout
        return cls(
            specs,
            footprint,
            {spec: _offers(name, spec, footprint, device) for spec in specs.values()},
            backends.cutoff_for(name, hardware),
            backends.product_for(name, layout.slots, hardware) if layout else None,
            backends.expert_product_for(name, footprint.model, hardware),
            backends.delta_net_for(name, footprint),
        )

    @property
    def _plain_product(self) -> GroupedProduct | None:
        layout, hardware = self.footprint.layout, self.footprint.hardware
        return backends.product_for("xla", layout.slots, hardware) if layout else None

    def checks(self) -> dict[_Key, Check]:
        footprint = self.footprint
        layout, dtype = footprint.layout, footprint.spec.dtype
        checks: dict[_Key, Check] = {
            (name, spec): AttentionCheck(attention, footprint.limits.token_buckets[-1])
            for spec, offer in self.attentions.items()
            for name, attention in offer.items()
            if name not in _UNCHECKED
        }
        if self.cutoff:
            checks[_CUTOFF, None] = CutoffCheck(self.cutoff)
        if layout and self.product and self.product != self._plain_product:
            checks[_ADAPTER, None] = ProductCheck(self.product, layout.rank, layout.dtype)
        if experts := self.experts:
            if has_experts := bool(footprint.model.experts):
                checks[_EXPERTS, None] = ExpertCheck(experts, dtype)
            if layouts := tuple(backends.quantised_layouts(footprint.model)):
                checks[_QUANTISED, None] = QuantisedCheck(experts, layouts, dtype, has_experts)
        if self.net and self.net != footprint.plain_delta_net:
            checks[_RECURRENT, None] = DeltaNetCheck(self.net, dtype)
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
        out = {name for name, _ in failed}
        return Kernels(
            {kind: attentions[spec] for kind, spec in self.specs.items()},
            tuple(sorted(names)),
            None if _CUTOFF in out else self.cutoff,
            self._plain_product if _ADAPTER in out else self.product,
            None if out & {_EXPERTS, _QUANTISED} else self.experts,
            self.footprint.plain_delta_net if _RECURRENT in out else self.net,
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
