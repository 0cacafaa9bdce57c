"""The owner of the device's state."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxllm.models.decoder import Decoder
from jaxllm.runner import step
from jaxllm.runner.allocation import empty_pool
from jaxllm.runner.backends import Backend
from jaxllm.runner.hardware import Hardware
from jaxllm.runner.packing import Packing
from jaxllm.sampling.edits import Edits
from jaxllm.sampling.settings import Mode, mode_for
from jaxllm.scheduler.plan import Limits, Plan, bucket_for
from jaxllm.scheduler.sequence import Ints
from jaxllm.structured.masks import mask_bytes

_SHARED_PAGES_A_CALL = 4096
_BIASES_A_CALL = 16384


class Scores(NamedTuple):
    """A step that lacks only its sampling."""

    logits: jax.Array  # [rows, vocabulary]
    draws: jax.Array
    mode: Mode


class Runner:
    """Dispatches steps without waiting for them."""

    _cache: step.Cache

    def __init__(
        self, model: Decoder, backend: Backend, limits: Limits, device: jax.Device
    ) -> None:
        hardware = Hardware.of(device)
        self.attention, self.limits, self.device = backend.attention, limits, device
        self._cutoff = backend.cutoff
        self.row_buckets = hardware.buckets(limits.max_seqs, self.attention.spec.dtype)
        structure, self._weights = step.split_model(model)
        self._programs = step.Programs(structure, self.attention, on_gpu=hardware.is_gpu)
        self.reset()

    def reset(self) -> None:
        """Starts again with an empty pool: an interrupted step may have consumed the old one."""
        if hasattr(self, "_cache"):
            for array in jax.tree.leaves(self._cache):
                array.delete()  # A traceback may keep them alive, and two pools need not fit.
        limits, pool = self.limits, self.attention.pool_type(self.limits.pages)
        shape = (limits.max_seqs, limits.pages_per_seq)
        tables = jax.device_put(np.zeros(shape, np.int32), self.device)
        self._last_sampled = jax.device_put(np.zeros(limits.max_seqs, np.int32), self.device)
        pools = [empty_pool(pool, self.device) for _ in self._weights.layers]
        self._cache = step.Cache(pools, tables)

    def submit(self, plan: Plan[Any]) -> Scores | None:
        """Starts a step's forward pass. If it samples, `sample` must follow before the next."""
        for start in range(0, plan.shared_pages.shape[1], _SHARED_PAGES_A_CALL):
            self._share_pages(plan.shared_pages[:, start : start + _SHARED_PAGES_A_CALL])
        packing = Packing(self.attention, bucket_for(self.limits.token_buckets, len(plan.rows)))
        hidden, draws = self._forward(packing.tokens, packing.pack(plan))
        if not plan.sampled:
            return None
        rows = bucket_for(self.row_buckets, len(plan.sampled))
        return Scores(self._logits(rows, hidden), draws, mode_for(plan.sampling))

    def sample(self, scores: Scores, edits: Edits) -> jax.Array:
        """The first entries of the result will be the tokens of `plan.sampled`."""
        logits = scores.logits
        if edits.masks:
            masks = np.full((len(logits), mask_bytes(logits.shape[1])), 255, np.uint8)
            for row, mask in edits.masks.items():
                masks[row] = mask
            logits = step.apply_masks(logits, masks.view(np.uint32))
        if edits.biases:
            logits = _add_biases(logits, edits)
        tokens: jax.Array
        tokens, self._last_sampled = step.draw(
            scores.mode, logits, scores.draws, self._last_sampled, self._cutoff
        )
        tokens.copy_to_host_async()
        return tokens

    def warmup_tasks(self) -> list[Callable[[], object]]:
        """A step of padding through each program. They leave the cache as it is."""
        bias = np.zeros(1, np.int32), np.zeros(1, np.float32)
        edits = Edits({0: np.array([255], np.uint8)}, {0: bias})

        def run(tokens: int, rows: int, mode: Mode) -> None:
            hidden, draws = self._forward(tokens, Packing(self.attention, tokens).blank())
            self.sample(Scores(self._logits(rows, hidden), draws, mode), edits).block_until_ready()

        tokens, rows = self.limits.token_buckets, self.row_buckets
        return [
            functools.partial(self._share_pages, np.zeros((3, 0), np.int32)),
            *(functools.partial(run, size, rows[0], Mode.GREEDY) for size in tokens),
            *(functools.partial(run, tokens[0], size, mode) for size in rows for mode in Mode),
        ]

    def _share_pages(self, entries: Ints) -> None:
        padded = np.full((3, _SHARED_PAGES_A_CALL), self.limits.max_seqs, np.int32)
        padded[:, : entries.shape[1]] = entries
        self._cache = self._cache._replace(tables=step.share_pages(self._cache.tables, padded))

    def _forward(self, tokens: int, buffer: Ints) -> tuple[jax.Array, jax.Array]:
        self._cache, hidden, draws = self._programs.forward(
            tokens, self._weights, self._cache, self._last_sampled, buffer
        )
        return hidden, draws

    def _logits(self, rows: int, hidden: jax.Array) -> jax.Array:
        logits: jax.Array = self._programs.logits(rows, self._weights.head, hidden)
        return logits


def _add_biases(logits: jax.Array, edits: Edits) -> jax.Array:
    tokens, values = zip(*edits.biases.values(), strict=True)
    rows = np.repeat(list(edits.biases), list(map(len, tokens)))
    padding = -len(rows) % _BIASES_A_CALL
    places = np.array([rows, np.concatenate(tokens)], np.int32)
    places = np.pad(places, ((0, 0), (0, padding)), constant_values=len(logits))
    addends = np.pad(np.concatenate(values), (0, padding))
    for start in range(0, len(addends), _BIASES_A_CALL):
        part = slice(start, start + _BIASES_A_CALL)
        logits = step.add_biases(logits, places[:, part], addends[part])
    return logits
