"""Counts the launches of a decode step's layer. It only compiles, so it needs no card."""

import itertools
import re

from benchmarks.compile_report import Forward
from benchmarks.cross_compile import Build


def launches_a_layer(shape: str, card: str, tokens: int = 16) -> int:
    """Compiles a decode step of a real model's first layers for a card, and counts one layer's."""
    return launches_between_layers(Forward.compile(card, shape, tokens, num_hidden_layers=3).build)


def launches_between_layers(build: Build) -> int:
    """Counts the launches from one layer's attention to the next's, where they are fewest.

    Work that a step does only once lies in whichever layer first needs it, and is left out.
    """
    entry = build.hlo[build.hlo.index("\nENTRY") :]
    launches = re.findall(r" (?:fusion|custom-call|copy)\(.*", entry)
    if len(launches) != build.launches:
        raise RuntimeError(f"Found {len(launches)} of the program's {build.launches} launches.")
    launches = [each for each in launches if "jit(embed_inputs)" not in each]
    ends = [n for n, each in enumerate(launches) if re.search('op_name="[^"]*paged_att', each)]
    return min(later - end for end, later in itertools.pairwise(ends))
