"""Checks a request's steering vectors against the model, and places them in its prompt."""

import collections
import hashlib
from collections.abc import Iterator, Sequence

import numpy as np

from jaxllm._utils import request_limits
from jaxllm._utils.checks import check_integer, check_size
from jaxllm.errors import invalid
from jaxllm.scheduler.interventions import Floats, Steering, SteeringTable
from jaxllm.steering import SteeringVector


class CheckedSteering:
    """Holds one `SamplingParams`' steering vectors, for any number of prompts."""

    def __init__(self, vectors: Sequence[SteeringVector], depth: int, hidden: int) -> None:
        rows: dict[bytes, tuple[int, Floats, Floats]] = {}
        counts: collections.Counter[int] = collections.Counter()
        self._placed: list[tuple[int, int, list[int], SteeringVector]] = []
        for each in vectors:
            check_integer("layer", each.layer, -depth - 1, depth)
            if (size := each.vector.shape[-1]) != hidden:
                raise invalid(
                    "vector", size, f"have the model's hidden size, {hidden}, as its size"
                )
            own = []
            for vector, factors in _changes(each):
                digest = hashlib.blake2b(vector.tobytes() + factors.tobytes(), digest_size=16)
                own.append(rows.setdefault(digest.digest(), (len(rows), vector, factors))[0])
            if (layer := each.layer % (depth + 1)) == depth and each.mode == "replace":
                rule = (
                    f"be below {depth} for mode='replace', as the last layer's states are read "
                    "after the final norm and steered before it. Pass them to logit_lens()"
                )
                raise invalid("layer", each.layer, rule)
            self._placed.append((layer, counts[layer], own, each))
            counts[layer] += 1
        name = "steering_vectors"
        check_size(name, len(rows), request_limits.STEERING_ROWS, "distinct vectors")
        check_size(
            name, max(counts.values()), request_limits.STEERING_A_LAYER, "entries for one layer"
        )
        _, *columns = zip(*rows.values(), strict=True)
        self._table = SteeringTable(tuple(rows), *map(np.stack, columns))

    def for_prompt(self, length: int, limit: int) -> Steering:
        """Resolves the positions for a prompt whose sequences end at `limit` tokens at most.

        The last of those is never an input, so nothing can steer it.
        """
        phases = {"all": (0, limit), "prompt": (0, length), "generated": (length, limit)}
        edits = []
        for layer, round, rows, each in self._placed:
            if isinstance(each.positions, str):
                edits.append((layer, round, rows[0], *phases[each.positions]))
                continue
            for index in each.positions:
                check_integer("positions", index, -length, limit - 2)
            places = [index + length * (index < 0) for index in each.positions]
            if len(set(places)) < len(places):
                raise invalid("positions", each.positions, "name each position once")
            edits += [
                (layer, round, rows[n % len(rows)], at, at + 1) for n, at in enumerate(places)
            ]
        return Steering(self._table, np.array(edits, np.int32))


def _changes(steering: SteeringVector) -> Iterator[tuple[Floats, Floats]]:
    """Yields the rows of a `SteeringTable` that stand for a steering vector."""
    scale = steering.scale
    factors = {"add": (1, scale, 0), "ablate": (1, 0, scale), "replace": (0, scale, 0)}
    for vector in np.atleast_2d(steering.vector).astype(np.float64):
        length = np.linalg.norm(vector) if steering.mode == "ablate" else 1
        yield (vector / length).astype(np.float32), np.array(factors[steering.mode], np.float32)
