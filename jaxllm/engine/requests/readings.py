"""Collects the hidden states and the attention patterns of a prompt, chunk by chunk."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jaxllm._utils import request_limits
from jaxllm._utils.checks import check_integer
from jaxllm.engine.requests.sites import Pattern
from jaxllm.errors import VLLMValidationError
from jaxllm.outputs import HiddenStates
from jaxllm.scheduler.images import PromptImages
from jaxllm.scheduler.interventions import Floats
from jaxllm.sites import Located, Site, SiteName

_QUERIES_AT_ONCE = 256


@dataclasses.dataclass(frozen=True)
class PromptReadings:
    """Holds what one set of params reads of a prompt.

    A pattern is computed on the host, from the queries and keys that attention was given. So it
    needs nothing of a backend, and the device never holds it.
    """

    states: Mapping[SiteName, Located]
    patterns: Mapping[int, Pattern]
    positions: Any  # As `SamplingParams.prompt_positions`.

    @functools.cached_property
    def sites(self) -> list[Site]:
        """The sites that the device reports, in the order of a chunk's results."""
        inputs = (site for each in self.patterns.values() for site in (each.queries, each.keys))
        return sorted({*inputs, *(each.site for each in self.states.values())})

    def _chosen(self, length: int) -> NDArray[np.intp]:
        if isinstance(self.positions, str):
            return np.arange(length)
        return np.array([index % length for index in self.positions])

    def check(self, length: int) -> None:
        for index in () if isinstance(self.positions, str) else self.positions:
            check_integer("prompt_positions", index, -length, length - 1)
        rows = 1 if self.positions == "mean" else len(self._chosen(length))
        size = sum(each.spec.heads for each in self.patterns.values()) * rows * length
        if size > request_limits.ATTENTION_WEIGHTS:
            raise VLLMValidationError(
                f"The attention patterns of {length:,} tokens would take {size / 2**28:,.1f} GiB. "
                "Ask for fewer layers, or choose the queries with prompt_positions.",
                parameter="prompt_attentions",
            )

    def wanted(self, length: int) -> range:
        """Returns the positions that the device must report."""
        if self.patterns:
            return range(length)
        chosen = self._chosen(length)
        return range(int(chosen.min()), int(chosen.max()) + 1)

    def kept(self, positions: range, length: int, results: list[Floats]) -> dict[Any, Any]:
        """Reduces a chunk's activations [positions, width] to what `joined` will need."""
        by_site = dict(zip(self.sites, results, strict=True))
        rows: Any = slice(None)
        if not isinstance(self.positions, str):
            rows = np.isin(positions, self._chosen(length))
        kept: dict[Any, Any] = {}
        for name, located in self.states.items():
            own = located.of(by_site[located.site])[rows]
            is_mean = self.positions == "mean"
            kept["states", name] = own.sum(axis=0, keepdims=True, dtype="f8") if is_mean else own
        for each in self.patterns.values():
            kept |= {each.queries: by_site[each.queries][rows], each.keys: by_site[each.keys]}
        return kept

    def joined(
        self, chunks: list[dict[Any, Any]], length: int, images: PromptImages | None
    ) -> tuple[HiddenStates | None, dict[int, Floats] | None]:
        """Returns an output's `prompt_hidden_states` and `prompt_attentions`."""
        whole = {key: np.concatenate([each[key] for each in chunks]) for key in chunks[0]}
        chosen, is_mean = self._chosen(length), self.positions == "mean"
        order = slice(None) if isinstance(self.positions, str) else np.unique_inverse(chosen)[1]
        states = {name: whole["states", name] for name in self.states}
        states = {
            name: (rows.sum(axis=0) / length).astype(np.float32) if is_mean else rows[order]
            for name, rows in states.items()
        }
        patterns = {}
        for index, each in self.patterns.items():
            inputs = whole[each.queries][order], whole[each.keys], chosen
            patterns[index] = _pattern(each, *inputs, images, mean=is_mean)
        return states or None, patterns or None


def _pattern(
    pattern: Pattern,
    queries: Floats,
    keys: Floats,
    positions: NDArray[np.intp],
    images: PromptImages | None,
    *,
    mean: bool,
) -> Floats:
    """Returns the weights [heads, rows, tokens] of queries at positions [rows], or their mean.

    The queries are [rows, heads * head_dim], each head followed by any sink, and the keys are
    [tokens, kv_heads * head_dim].
    """
    spec, length = pattern.spec, len(keys)
    k = keys.reshape(length, -1, spec.head_dim).transpose(1, 2, 0)[:, None]
    q = queries.reshape(len(queries), len(k), spec.heads // len(k), -1).transpose(1, 2, 0, 3)
    last_seen = np.arange(length)
    for view in images.placeholders if images and pattern.two_way else ():
        last_seen[view.start : view.stop] = view.stop - 1
    found = np.zeros((spec.heads, 1 if mean else len(positions), length), np.float32)
    for start in range(0, len(positions), _QUERIES_AT_ONCE):
        some = slice(start, start + _QUERIES_AT_ONCE)
        scores = q[:, :, some, : spec.head_dim] @ k * np.float32(spec.scale)
        if spec.soft_cap:
            scores = np.tanh(scores / spec.soft_cap) * spec.soft_cap
        at, key = positions[some, None], np.arange(length)
        scores[:, :, (key > last_seen[at]) | (at - key >= (spec.window or length))] = -np.inf
        scores = np.concatenate([scores, q[:, :, some, spec.head_dim :]], axis=3)
        scores = np.exp(scores - scores.max(axis=3, keepdims=True))
        weights = (scores / scores.sum(axis=3, keepdims=True))[..., :length]
        weights = weights.reshape(spec.heads, -1, length)
        if mean:
            found += weights.sum(axis=1, keepdims=True) / len(positions)
        else:
            found[:, some] = weights
    return found[:, 0] if mean else found
