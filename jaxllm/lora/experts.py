"""Reads an adapter's factors for experts and their routers.

PEFT saves either one pair for a whole stack of experts' matrices, or a pair for each expert's
module. Both become one `Factors` for the stack, under the name that transformers has for it.
"""

import collections
import dataclasses
import functools
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from jaxllm.lora.factors import Factors, Pair, bad, is_targeted, read_pair
from jaxllm.models.names import usual_name

# The module of all the experts, then any of PEFT's wrappers, or one expert's own projection.
_MODULE = re.compile(r"(.+\.experts)\.(?:(base_layer\.)|(\d+)\.(gate|up|down)_proj\.)?")


class Stack(NamedTuple):
    """Describes one matrix of all a layer's experts."""

    shape: tuple[int, int, int]  # [experts, out, in]
    parts: tuple[str, ...]  # Those among "gate", "up" and "down" that it fuses, in order.
    # transformers stores it as [experts, in, out], with the parts' columns in turn. So no adapter
    # has a pair for one part.
    transposed: bool


@dataclasses.dataclass(frozen=True)
class ExpertTargets:
    """Describes the stacks and the routers of a model, by their names in transformers."""

    stacks: Mapping[str, Stack] = dataclasses.field(default_factory=dict)
    routers: Mapping[str, tuple[int, int]] = dataclasses.field(default_factory=dict)
    # The setting `max_expert_lora_rank`. A stack has room for that rank for each of its parts.
    max_rank: int | None = None
    base_prefix: str = ""

    @functools.cached_property
    def _by_usual_name(self) -> dict[str, str]:
        return {usual_name(f"{name}."): name for name in (*self.stacks, *self.routers)}

    def _find(self, dotted: str) -> str | None:
        spellings = (usual_name(prefix + dotted) for prefix in ("", self.base_prefix))
        return next(filter(None, map(self._by_usual_name.get, spellings)), None)

    def _stacks_of(self, module: str) -> list[str]:
        names = (self._find(f"{module}.{last}_proj.") for last in ("gate_up", "up", "down"))
        return [name for name in names if name]

    def locate(self, name: str) -> str | None:
        """Returns one name for all spellings of an adapter's module, if it is one of these."""
        if (own := self._find(f"{name}.")) in self.routers:
            return own
        match = _MODULE.fullmatch(usual_name(f"{name}."))
        if not (match and (stacks := self._stacks_of(match[1]))):
            return None
        if match[3] and not self._stack_with(match[4], int(match[3]), stacks):
            return None
        return stacks[0].rpartition(".")[0] + match[0].removeprefix(match[1]).removesuffix(".")

    def _stack_with(self, part: str, expert: int, names: list[str]) -> str | None:
        """Returns which of these stacks holds one expert's projection."""
        for name in names:
            shape, parts, transposed = self.stacks[name]
            if part in parts and expert < shape[0] and not transposed:
                return name
        return None

    def read(
        self, pairs: Mapping[str, Pair], config: Mapping[str, Any], dtype: str
    ) -> dict[str, Factors]:
        """Checks the tensors of the modules that `locate` knows, by the adapter's own names."""
        factors: dict[str, Factors] = {}
        singles: dict[str, dict[tuple[int, str], Factors]] = collections.defaultdict(dict)
        for name, pair in pairs.items():
            own = self.locate(name) or name
            if own in self.routers:
                factors[own] = read_pair(name, pair, config, self.routers[own], dtype)
                continue
            match = _MODULE.fullmatch(f"{own}.")
            assert match
            names = self._stacks_of(match[1])
            if match[3]:
                stack = self._stack_with(match[4], expert := int(match[3]), names) or own
                (_, outputs, inputs), parts, _ = self.stacks[stack]
                shape = outputs // len(parts), inputs
                singles[stack][expert, match[4]] = read_pair(name, pair, config, shape, dtype)
                continue
            _check_version(config.get("peft_version"), self.stacks[names[0]])
            stack = names[0] if match[2] else self._outermost(names, pair, config)
            key = name.removesuffix(".base_layer") + stack[stack.rindex(".") :]
            if stack in factors:
                raise bad(f"It has two pairs for {key}. Give those of one adapter.")
            factors[stack] = read_pair(key, pair, config, self.stacks[stack].shape, dtype)
        if both := sorted(factors.keys() & singles):
            raise bad(f"It has pairs both for {both[0]} and for its experts. Give one kind.")
        factors |= {name: _joined(self.stacks[name], its) for name, its in singles.items()}
        self._check_room(factors)
        return factors

    def _outermost(self, names: list[str], pair: Pair, config: Mapping[str, Any]) -> str:
        """Returns the stack of a pair that names none. Its shape says which, unless both fit."""
        inputs = pair["A"].shape[-1:] if "A" in pair else None
        outputs = pair["B"].shape[:1] if "B" in pair else None
        shapes = {name: self.stacks[name].shape for name in names}
        fitting = [name for name, its in shapes.items() if (its[1:2], its[2:]) == (outputs, inputs)]
        targeted = [name for name in fitting or names if is_targeted(name, config)]
        return (targeted or fitting or names)[-1]

    def _check_room(self, factors: Mapping[str, Factors]) -> None:
        stacks = ((each, self.stacks[name]) for name, each in factors.items() if each.a.ndim == 3)
        needed = max((-(-each.rank // len(stack.parts)) for each, stack in stacks), default=1)
        if factors and needed > (self.max_rank or 0):
            raise bad(
                f"It changes experts or their router, and the engine's max_expert_lora_rank is "
                f"{self.max_rank}. Start an engine with max_expert_lora_rank={needed}."
            )


def _check_version(version: object, stack: Stack) -> None:
    """Refuses a pair whose PEFT gave A the stack's outputs. A square stack's shape hides that."""
    swapping = ("0.19.0", "0.19.1.dev", "0.18.2.dev" if stack.transposed else "0.18.")
    if str(version).startswith(swapping):
        raise bad(
            f"PEFT {version} saved its pairs for the experts with inputs and outputs exchanged. "
            "Merge it into the model with that version, or train it with PEFT 0.19.1 or newer."
        )


def _joined(stack: Stack, singles: Mapping[tuple[int, str], Factors]) -> Factors:
    """Joins pairs by expert and part. Each part gets ranks of its own, and zeros fill the rest."""
    (experts, outputs, inputs), parts, _ = stack
    ranks = [
        max((f.rank for (_, p), f in singles.items() if p == part), default=0) for part in parts
    ]
    scales, height = {each.scale for each in singles.values()}, outputs // len(parts)
    dtypes = {array.dtype for each in singles.values() for array in each[:2]}  # type: ignore[attr-defined]
    is_alike = len(scales) == len(dtypes) == 1  # Otherwise each scale goes into its b.
    dtype = dtypes.pop() if is_alike else np.float32
    a = np.zeros((experts, sum(ranks), inputs), dtype)
    b = np.zeros((experts, outputs, sum(ranks)), dtype)
    for (expert, part), each in singles.items():
        index = parts.index(part)
        own = slice(first := sum(ranks[:index]), first + each.rank)
        a[expert, own] = each.a
        scaled = each.b if is_alike else each.b.astype(np.float32) * each.scale
        b[expert, index * height : (index + 1) * height, own] = scaled
    return Factors(a, b, scales.pop() if is_alike else 1.0)
