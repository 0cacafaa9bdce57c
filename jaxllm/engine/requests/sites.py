"""Checks the sites that requests read and steer, against one engine."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import numpy as np

from jaxllm.engine.requests.steering import CheckedSteering
from jaxllm.errors import VLLMValidationError
from jaxllm.models.base import Model
from jaxllm.models.layers.context import KVSpec
from jaxllm.models.registry import is_built_in
from jaxllm.scheduler.config import SchedulerConfig
from jaxllm.scheduler.images import PromptImages
from jaxllm.sites import KEYS, PARTS, QUERIES, RESIDUAL, Located, Site, SiteName
from jaxllm.steering import SteeringVector

Captures = tuple[tuple[Site, int], ...]  # As `Sequence.captures`.


@dataclasses.dataclass(frozen=True)
class Pattern:
    """Says what one layer's attention weights are computed from."""

    queries: Site
    keys: Site
    spec: KVSpec
    two_way: bool  # The tokens of a picture see each other in this layer.


class SiteChecker:
    """Finds sites in an engine's model, and holds a request to what a step has room for."""

    def __init__(
        self, model: Model, limits: SchedulerConfig, is_two_way: Callable[[KVSpec], bool]
    ) -> None:
        self._model, self._limits, self._is_two_way = model, limits, is_two_way
        self.sites = model.sites()
        self._check_offered = functools.cache(functools.partial(_check_offered, model))

    def steering(self, vectors: Sequence[SteeringVector] | None) -> CheckedSteering:
        for each in vectors or ():
            self._check_offered(each.locate(self.sites).site)
        return CheckedSteering(vectors or (), self.sites)

    def to_read(self, name: str, given: Iterable[SiteName] | None) -> dict[SiteName, Located]:
        found = {each: self.sites.locate(name, each, read=True) for each in given or ()}
        for located in found.values():
            self._check_offered(located.site)
        return found

    def patterns(self, indices: Iterable[int] | None) -> dict[int, Pattern]:
        found, specs = {}, self._model.cache_specs() if indices else ()
        for index in indices or ():
            spec: Any = specs[layer := self.sites.attention_layer("prompt_attentions", index)]
            keys = Site(layer if spec.kv_from is None else spec.kv_from, KEYS)
            found[index] = Pattern(Site(layer, QUERIES), keys, spec, self._is_two_way(spec))
        return found

    def captures(self, sites: Iterable[Site]) -> Captures:
        """Lists what steps must keep for these sites. The last residual is always there."""
        inner = sorted({*sites} - {Site(self.sites.depth)})
        return tuple((site, self.sites.cost(site)) for site in inner)

    def most_captured(self, images: PromptImages | None) -> int:
        """Returns the size, in residuals, of the sites that one prompt may read."""
        views = images.placeholders if images and images.two_way else ()
        return self._limits.most_captured(max((v.stop - v.start for v in views), default=1))

    def check_fits(self, captures: Captures, images: PromptImages | None) -> None:
        if (size := sum(size for _, size in captures)) > (most := self.most_captured(images)):
            raise VLLMValidationError(
                f"These sites are as large as {size} residuals, and a step has room for {most}. "
                "Read fewer in one request.",
                parameter="prompt_hidden_states",
            )

    def depth_for(self, sites: Iterable[Site]) -> int | None:
        """Returns how many layers must run for these sites, or None if all must."""
        needed = max(site.layer + (site.part != RESIDUAL) for site in sites)
        return needed if needed < self.sites.depth else None


def _check_offered(model: Model, site: Site) -> None:
    """Raises if a registered family's layer lacks a site, which tracing it shows."""
    if site.part in PARTS[1:] and not is_built_in(model):
        tokens = np.zeros((1, 1), np.int32)
        jax.eval_shape(lambda m: m.hidden_states(tokens, output_hidden_states=[site]), model)
