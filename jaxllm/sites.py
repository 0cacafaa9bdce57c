"""Names the places inside a model at which activations are read and steered.

Users write a site as `5`, `(5, "mlp")` or `(5, "heads", 3)`. `Sites.locate` checks that against a
model, and gives the form that the engine uses.
"""

import dataclasses
from typing import Any, NamedTuple

from jaxllm._utils.checks import as_list, check_integer, is_integer, is_one_of
from jaxllm.errors import invalid

__all__ = ["SiteName"]

SiteName = int | tuple[int, str] | tuple[int, str, int]

RESIDUAL = "residual"  # The input of a layer.
HEADS = "heads"  # The heads' results side by side, before the output projection.
ATTENTION = "attention"  # The result of that projection.
MLP = "mlp"  # The result of the MLP, or of the experts.
PARTS = RESIDUAL, HEADS, ATTENTION, MLP
# The engine also reads what attention is given, to compute its pattern on the host.
QUERIES, KEYS = "queries", "keys"


class Site(NamedTuple):
    """One part of one layer. The residual after the last layer has the model's depth."""

    layer: int
    part: str = RESIDUAL


class Located(NamedTuple):
    """The columns [start, stop) of a site's activations [tokens, width]."""

    site: Site
    start: int
    stop: int

    @property
    def width(self) -> int:
        return self.stop - self.start

    def of(self, activations: Any) -> Any:
        return activations[..., self.start : self.stop]


def site_name(name: str, given: Any) -> SiteName:
    """Checks how a site is spelled, and returns it as an integer or a tuple."""
    if is_integer(given):
        return int(given)
    if isinstance(given, tuple | list) and len(given) in (2, 3):
        layer, part, *head = given
        if is_one_of(part, (HEADS,) if head else PARTS) and all(map(is_integer, (layer, *head))):
            return int(layer), str(part), *map(int, head)  # type: ignore[return-value]
    rule = f"be an integer, (layer, part) with a part among {PARTS}, or (layer, 'heads', head)"
    raise invalid(name, given, rule)


def site_names(name: str, given: Any) -> list[SiteName]:
    return [site_name(name, each) for each in as_list(name, given)]


@dataclasses.dataclass(frozen=True)
class Sites:
    """Holds the sizes of one model's sites."""

    hidden: int
    final_width: int  # That of the states after the final norm.
    heads: tuple[tuple[int, int], ...]  # Each layer's number of heads, and their size.
    attending: tuple[int, ...]  # The layers that have attention.
    has_sinks: bool  # Each head of the queries then has one more number.
    latent_size: int = 0  # With latent attention, each head of the queries and keys has this size.
    absent: frozenset[Site] = frozenset()  # Some families' layers have only attention or an MLP.

    @property
    def depth(self) -> int:
        return len(self.heads)

    @property
    def widest(self) -> int:
        return max(self.hidden, *(count * size for count, size in self.heads))

    def locate(self, name: str, given: Any, *, read: bool = False) -> Located:
        """Finds a site. With `read`, the last residual is the one after the final norm."""
        spelled = site_name(name, given)
        layer, part, *head = (spelled, RESIDUAL) if isinstance(spelled, int) else spelled
        count = self.depth + (part == RESIDUAL)
        check_integer(name, layer, -count, count - 1)
        site = Site(layer % count, part)
        if site in self.absent:
            layers = [n for n in range(self.depth) if Site(n, part) not in self.absent]
            raise invalid(name, given, f"name a layer that has {part!r}, which are {layers}")
        if part != HEADS:
            is_final = read and site == Site(self.depth)
            return Located(site, 0, self.final_width if is_final else self.hidden)
        heads, size = self.heads[site.layer]
        if not head:
            return Located(site, 0, heads * size)
        if not -heads <= head[0] < heads:
            raise invalid(name, given, f"name a head from 0 to {heads - 1}")
        return Located(site, start := head[0] % heads * size, start + size)

    def attention_layer(self, name: str, index: Any) -> int:
        """Returns the layer of an index in transformers' `attentions`. It skips the others."""
        check_integer(name, index, -len(self.attending), len(self.attending) - 1)
        return self.attending[int(index)]

    def cost(self, site: Site) -> int:
        """Returns how many residuals take as much memory as a site's activations."""
        if site.part in (RESIDUAL, ATTENTION, MLP):
            return 1
        heads, size = self.heads[site.layer]
        size = size if site.part == HEADS else self.latent_size or size
        return -(-heads * (size + (site.part == QUERIES and self.has_sinks)) // self.hidden)
