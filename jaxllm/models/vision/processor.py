"""Defines how a family resizes pictures, and what it writes in a prompt in their place."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, NamedTuple

import numpy as np
from numpy.typing import NDArray

from jaxllm._utils.checks import check_integer
from jaxllm.errors import invalid, unsupported
from jaxllm.models.vision.base import Geometry
from jaxllm.multimodal.inputs import Grid, Pixels

Spell = Callable[[int], str]  # It gives a token's text.
Check = Callable[[str, Any], None]

# Scripts pass these beside the options for pictures. They concern only video.
_FOR_VIDEO = "fps", "num_frames", "nframes", "min_frames", "max_frames", "do_sample_frames"


class Layout(NamedTuple):
    """Says what a picture of some size becomes."""

    grids: tuple[Grid, ...]  # One for each view.
    # It replaces the placeholder. Each run of picture tokens is one token here, to be repeated.
    text: str
    by_rows: bool = False  # A run is one row of a view, and one other token follows each.


def check_positive(name: str, value: Any) -> None:
    check_integer(name, value, 1)


def check_sides(*keys: str) -> Check:
    """Returns the check of an option that is a dict of positive integers under these keys."""

    def check(name: str, value: Any) -> None:
        if not (isinstance(value, Mapping) and value and value.keys() <= set(keys)):
            raise invalid(name, value, f"be a dict with {' or '.join(map(repr, keys))}")
        for key, each in value.items():
            check_positive(f"{name}[{key!r}]", each)

    return check


class Processor:
    """Wraps transformers' Pillow processor, with one set of `mm_processor_kwargs`.

    transformers' own processors would expand the placeholders too, but most of them need torch.
    """

    class_name: ClassVar[str]
    options: ClassVar[Mapping[str, Check]] = {}  # The `mm_processor_kwargs` that it takes.
    how_to_shrink: ClassVar[str] = "Use fewer pictures"

    def __init__(
        self, config: Any, geometry: Geometry, fields: Mapping[str, Any], given: Mapping[str, Any]
    ) -> None:
        """Takes the outer configuration, the fields of the processor's file, and the options."""
        given = {k: v for k, v in given.items() if k not in _FOR_VIDEO and v is not None}
        for name, value in given.items():
            if name not in self.options:
                known = ", ".join(self.options) or "none"
                raise unsupported(name, value, f"Of mm_processor_kwargs, this model takes {known}.")
            self.options[name](name, value)
        if fields.get("do_resize") is False:
            raise unsupported("do_resize", False, "Set it to true in the processor's file.")
        self.config, self.geometry, self.saved, self.given = config, geometry, fields, given
        self.fields = {**{k: v for k, v in fields.items() if v is not None}, **given}

    def with_options(self, given: Mapping[str, Any]) -> "Processor":
        """Returns a processor that has these options on top of its own."""
        return type(self)(self.config, self.geometry, self.saved, {**self.given, **given})

    @functools.cached_property
    def pillow(self) -> Any:
        """transformers' processor. It is imported only when a picture comes."""
        import transformers

        return getattr(transformers, self.class_name)(**self.fields)

    @property
    def normalisation(self) -> NDArray[np.float32]:
        """Returns the factor and then the offset [2, 3] that make each channel's byte a float."""
        own = self.pillow
        mean, std = (own.image_mean, own.image_std) if own.do_normalize else (0, 1)
        scale, std = own.rescale_factor if own.do_rescale else 1, np.broadcast_to(std, 3)
        return np.array([scale / std, -np.array(mean) / std], np.float32)

    @property
    def largest_view(self) -> int:
        """The most tokens of one view."""
        raise NotImplementedError

    def placeholder(self, spell: Spell) -> str:
        """Returns the token that a prompt has once for each picture."""
        return spell(self.config.image_token_id)

    def in_a_message(self, spell: Spell) -> str:
        """Returns what a chat template would write for a picture, for one that only takes text."""
        return self.placeholder(spell)

    def layout(self, height: int, width: int, spell: Spell) -> Layout:
        """Plans a picture of this size, without touching any pixel."""
        rows, columns = (side // self.geometry.unit for side in self.resized(height, width))
        return self.layout_of(Grid(rows, columns), spell)

    def resized(self, height: int, width: int) -> tuple[int, int]:
        """Returns the height and the width that a picture is resized to."""
        raise NotImplementedError

    def layout_of(self, grid: Grid, spell: Spell) -> Layout:
        """Plans a picture that has been resized to this grid."""
        return Layout((grid,), spell(self.config.image_token_id))

    def grid_of_embeds(self, tokens: int) -> Grid | None:
        """Returns the grid of `image_embeds` that come without one, unless it must be given."""
        return None

    def views(self, image: Any) -> list[Pixels]:
        """Resizes a Pillow image in RGB to the views that `layout` has planned."""
        height, width = self.resized(image.height, image.width)
        return [np.asarray(image.resize((width, height), self.pillow.resample))]

    def _unnormalised(self, image: Any, **options: Any) -> list[Pixels]:
        """Runs transformers' processor up to the point where bytes would become floats."""
        found = self.pillow([image], do_rescale=False, do_normalize=False, **options)
        views = found["pixel_values"]
        return [view.transpose(1, 2, 0) for view in (views[0] if type(views[0]) is list else views)]


def blank(height: int, width: int) -> Pixels:
    """Returns an image [3, height, width] that takes no memory, for what only reads its size."""
    return np.broadcast_to(np.uint8(0), (3, height, width))
