"""Checks a request's steering vectors against the model, and places them in its prompt."""

import collections
import hashlib
from collections.abc import Iterator, Sequence

import numpy as np

from jaxllm._utils import request_limits
from jaxllm._utils.checks import check_integer, check_size
from jaxllm.errors import invalid
from jaxllm.scheduler.interventions import Floats, Steering, SteeringTable
from jaxllm.sites import PARTS, Located, Sites
from jaxllm.steering import SteeringVector


class CheckedSteering:
    """Holds the steering vectors of one set of params, for any number of prompts."""

    def __init__(self, vectors: Sequence[SteeringVector], sites: Sites) -> None:
        rows: dict[bytes, tuple[int, Floats, Floats]] = {}
        counts: collections.Counter[int] = collections.Counter()
        self._placed: list[tuple[int, int, list[int], SteeringVector]] = []
        for each in vectors:
            located, own = each.locate(sites), []
            for vector, factors in _changes(each, located, sites.widest):
                digest = hashlib.blake2b(vector.tobytes() + factors.tobytes(), digest_size=16)
                own.append(rows.setdefault(digest.digest(), (len(rows), vector, factors))[0])
            self._placed.append((layer := located.site.layer, counts[layer], own, each))
            counts[layer] += 1
        name = "steering_vectors"
        check_size(name, len(rows), request_limits.STEERING_ROWS, "distinct vectors")
        most = max(counts.values(), default=0)
        check_size(name, most, request_limits.STEERING_A_LAYER, "entries for one layer")
        _, *columns = zip(*rows.values(), strict=True) if rows else [()]
        self._table = SteeringTable(tuple(rows), *map(np.stack, columns)) if rows else None

    def for_prompt(self, length: int, inputs: int) -> Steering | None:
        """Resolves the positions for a prompt whose sequences run at most so many `inputs`."""
        if self._table is None:
            return None
        phases = {"all": (0, inputs), "prompt": (0, length), "generated": (length, inputs)}
        edits = []
        for layer, round, rows, each in self._placed:
            if isinstance(each.positions, str):
                edits.append((layer, round, rows[0], *phases[each.positions]))
                continue
            for index in each.positions:
                check_integer("positions", index, -length, inputs - 1)
            places = [index + length * (index < 0) for index in each.positions]
            if len(set(places)) < len(places):
                raise invalid("positions", each.positions, "name each position once")
            edits += [
                (layer, round, rows[n % len(rows)], at, at + 1) for n, at in enumerate(places)
            ]
        return Steering(self._table, np.array(edits, np.int32))


def _changes(
    steering: SteeringVector, located: Located, width: int
) -> Iterator[tuple[Floats, Floats]]:
    """Yields the rows of a `SteeringTable` that stand for a steering vector."""
    scale, place = steering.scale, (PARTS.index(located.site.part), located.start, located.stop)
    factors = {"add": (1, scale, 0), "ablate": (1, 0, scale), "replace": (0, scale, 0)}
    for vector in np.atleast_2d(steering.vector).astype(np.float64):
        row = np.zeros(width, np.float32)
        located.of(row)[:] = vector / (np.linalg.norm(vector) if steering.mode == "ablate" else 1)
        yield row, np.array((*factors[steering.mode], *place), np.float32)
