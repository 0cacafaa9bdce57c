"""Jits the functions of `functions.py` for one model, and strings them into a forward pass."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxllm.models.parallel.placement import OWN, SAME, Placement
from jaxllm.runner.devices.hardware import Hardware
from jaxllm.runner.kv_cache.arrays import KVCache, read_pages, write_pages
from jaxllm.runner.step import functions
from jaxllm.runner.step.bursts import BurstShape, BurstState, compiler_options, run_burst
from jaxllm.runner.step.context import PagedContext
from jaxllm.runner.step.functions import ForwardResult, ModelStructure, Weights
from jaxllm.runner.step.interventions import ExtraInputs, Route, add_rows, steer, take_known
from jaxllm.runner.step.last_layer import LastLayer
from jaxllm.runner.step.packing import Packing
from jaxllm.runner.step.probes import run_probed_layer
from jaxllm.sites import Site
from pallas_kernels import compiling
from pallas_kernels.attention import PagedAttention


class _Parts(NamedTuple):
    """The jitted parts of a forward pass. Layers of one kind share theirs."""

    embed_inputs: Any
    layers: list[Any]
    sampled_hidden_states: Any
    steer: Any
    add_rows: Any
    store_layer: Any
    probed_layers: list[Any]
    take_known: Any
    stack_choices: Any


class _Forwards(NamedTuple):
    """The programs that run the model with one form of each backend."""

    whole: Any
    parts: _Parts
    burst: Any


class Programs:
    """Holds the jitted programs, which compile for each bucket and each set of captured sites."""

    def __init__(self, structure: ModelStructure, hardware: Hardware, fixed_order: bool) -> None:
        self._structure, on_gpu = structure, hardware.is_gpu
        self._on_gpu, self._awaits = on_gpu, not (on_gpu or structure.placement.is_single)
        self._jit = jit = _awaited_jit if self._awaits else compiling.jit
        # A card gets the whole pass as one program, and so as one CUDA graph. The CPU calls one
        # layer's program again and again, which compiles much sooner, and costs time only in the
        # native kernels' short steps. A fixed order always goes by layers, so that capturing
        # hidden states cannot change what is fused.
        most = math.inf if on_gpu else 64 if hardware.native else 0
        self._most_for_whole = 0 if fixed_order else most
        self._forwards: dict[Any, _Forwards] = {}
        self.logits = jit(
            _program(structure, functions.compute_logits, OWN, SAME, SAME), static_argnums=0
        )
        self.states = jit(_program(structure, functions.final_hidden_states, OWN, SAME, SAME))
        self.sums = jit(_program(structure, functions.summed_hidden_states, OWN, SAME, SAME))
        per_shard = structure.placement.per_shard
        self.read_pages = compiling.jit(per_shard(read_pages, (OWN, SAME), OWN), static_argnums=0)
        write = per_shard(write_pages, (OWN, SAME, OWN), OWN)
        self.write_pages = compiling.jit(write, donate_argnums=0)

    def last_layer_bucket(self, tokens: int) -> int | None:
        """Returns the smaller bucket in which a step's last layer may run, if there is one.

        It is the smallest that runs in parts, so its layer's program exists already.
        """
        if (structure := self._structure).routed:
            return None  # Every token's choice of experts is read.
        backend = structure.backends[structure.kinds[structure.layers[-1]].backend]
        in_parts = (n for n in structure.limits.token_buckets if n > max(self._most_for_whole, 64))
        smaller = next(in_parts, tokens)
        if not isinstance(backend, PagedAttention):
            return None
        # `last_layer` moves an encoder's runs, which would change their distances to the keys.
        spec = backend.spec
        may_move = spec.causal or not (spec.window or spec.bias_reach)
        return smaller if 2 * smaller <= tokens and may_move else None

    def runs_whole(self, tokens: int) -> bool:
        """Says whether a bucket's forward pass is one program."""
        return tokens <= self._most_for_whole

    def forward(
        self, packing: Packing, route: Route, *arguments: Any, last: LastLayer | None = None
    ) -> ForwardResult:
        """Runs `_forward` for a bucket. The arguments are those that follow `route`.

        An unusual route goes by layers on a card too, since each would be another whole program.
        """
        whole, parts, _ = self._forward_with(packing)
        if not (self.runs_whole(packing.tokens) and route.is_usual):
            return _forward(self._structure, parts, packing.tokens, route, *arguments, last=last)
        result: ForwardResult = whole(packing.tokens, Route(route.captures), *arguments)
        return result

    def lower_forward(
        self, placement: Placement, packing: Packing, *arguments: Any
    ) -> list[jax.stages.Lowered]:
        """Lowers what `forward` would run for arguments of these types."""
        whole, parts, _ = self._forward_with(packing)
        if self.runs_whole(packing.tokens):
            return [whole.lower(packing.tokens, *arguments)]
        lowered: dict[Any, Any] = {}

        def lower(part: Any, *types: Any) -> Any:
            if part not in lowered:
                lowered[part] = part.lower(*types)
            return jax.tree.map(placement.shared_type, lowered[part].out_info)

        lowering = jax.tree.map(lambda part: functools.partial(lower, part), parts)
        _forward(self._structure, lowering, packing.tokens, *arguments)
        return list(lowered.values())

    def burst(self, shape: BurstShape, *arguments: Any) -> BurstState:
        """Runs `run_burst`. The arguments are those that follow `shape`."""
        result = self._forward_with(shape.packing).burst(shape, *arguments)
        return jax.block_until_ready(result) if self._awaits else result  # type: ignore[no-any-return]

    def lower_burst(self, shape: BurstShape, *arguments: Any) -> jax.stages.Lowered:
        """Lowers what `burst` would run for arguments of these types."""
        return self._forward_with(shape.packing).burst.lower(shape, *arguments)  # type: ignore[no-any-return]

    def _forward_with(self, packing: Packing) -> _Forwards:
        """Returns the programs with the packing's form of each backend."""
        if (forms := packing.backends) not in self._forwards:
            structure = dataclasses.replace(self._structure, backends=forms)
            forward = forward_function(structure)
            logits = _program(structure, functions.compute_logits, OWN, SAME, SAME)
            burst = functools.partial(run_burst, forward, logits, not self._on_gpu)
            options = compiler_options(on_gpu=self._on_gpu)
            made = _Forwards(
                self._jit(forward, static_argnums=(0, 1), donate_argnums=3),
                _parts(structure, self._jit),
                jax.jit(
                    burst, static_argnums=0, donate_argnums=(2, 3, 4), compiler_options=options
                ),
            )
            # Another thread may have come first, and its programs are the ones being compiled.
            self._forwards.setdefault(forms, made)
        return self._forwards[forms]


def _awaited_jit(function: Callable[..., Any], **options: Any) -> Callable[..., Any]:
    """Jits and waits for each call, since simulated devices deadlock on many queued all-reduces."""
    jitted = jax.jit(function, **options)
    return lambda *args: jax.block_until_ready(jitted(*args))


def _program(structure: ModelStructure, function: Callable[..., Any], *takes: jax.P) -> Any:
    return structure.placement.per_shard(functools.partial(function, structure), takes)


def forward_function(structure: ModelStructure) -> Callable[..., ForwardResult]:
    """Returns `_forward` over jitted parts, so that a kind of layer is traced once."""
    return functools.partial(_forward, structure, _parts(structure, jax.jit))


def _parts(structure: ModelStructure, jit: Callable[..., Any]) -> _Parts:
    kinds, probed, takes = [], [], (OWN, SAME, OWN, PagedContext.partition_specs())
    for kind in range(len(structure.kinds)):
        function = functools.partial(functions.run_layer, structure, kind)
        program = structure.placement.per_shard(function, takes, (SAME, OWN, SAME))
        kinds.append(jit(program, donate_argnums=(1, 2)))
        probing = functools.partial(run_probed_layer, structure, kind)
        gives = SAME, OWN, SAME, SAME
        program = structure.placement.per_shard(probing, (*takes, SAME, SAME), gives)
        probed.append(jit(program, static_argnums=0, donate_argnums=(2, 3)))
    store = functools.partial(functions.store_layer, structure)
    embed_inputs = _program(structure, functions.embed_inputs, OWN, SAME, SAME, SAME, SAME)
    return _Parts(
        jit(embed_inputs, static_argnums=0, donate_argnums=2),
        [kinds[kind] for kind in structure.layers],
        jit(_program(structure, functions.sampled_hidden_states, OWN, SAME, SAME)),
        jit(structure.placement.per_shard(steer, (SAME,) * 3), donate_argnums=0),
        jit(structure.placement.per_shard(add_rows, (SAME,) * 3), donate_argnums=0),
        jit(structure.placement.per_shard(store, takes, OWN), donate_argnums=2),
        [probed[kind] for kind in structure.layers],
        jit(structure.placement.per_shard(take_known, (SAME,) * 3), donate_argnums=0),
        jit(structure.placement.per_shard(functools.partial(jnp.stack, axis=1), (SAME,))),
    )


def _forward(
    structure: ModelStructure,
    parts: _Parts,
    tokens: int,
    route: Route,
    weights: Weights,
    cache: KVCache,
    last_sampled: jax.Array,
    buffer: jax.Array,
    extras: ExtraInputs | None = None,
    *,
    last: LastLayer | None = None,
) -> ForwardResult:
    """Runs a packed step through the model. It is either traced whole, or calls each part.

    A whole program's route names no steered site. It steers every residual, and so serves them all.
    """
    extras = extras or ExtraInputs()
    depth = len(parts.layers) if route.depth is None else route.depth

    def steered(x: jax.Array, layers: int) -> jax.Array:
        if layers in route.entries:
            x = parts.take_known(x, extras.known, np.int32(layers))
        if extras.steering and (Site(layers) in route.steered or not route.steered):
            x = parts.steer(x, extras.steering, np.int32(layers))
        return x

    def with_pictures(x: jax.Array, layers: int) -> jax.Array:
        if extras.images and 0 < layers < len(extras.images.rows):
            x = parts.add_rows(x, extras.images.rows[layers], extras.images.given)
        return x

    x, context, draws = parts.embed_inputs(
        tokens,
        weights.stem,
        cache.block_tables,
        last_sampled,
        buffer,
        extras._replace(steering=None, known=None),
    )
    arrays, states, residuals = list(cache.arrays), list(cache.states), {}
    choices: list[jax.Array] = []
    for n in range(route.first, depth):
        (group, array, _, has_cache), x = structure.places[n], steered(x, n)
        if Site(n) in route.captures:
            residuals[Site(n)] = jnp.copy(x)  # The layer's program consumes x.
        x, backend = with_pictures(x, n), structure.kinds[structure.layers[n]].backend
        is_paged = isinstance(structure.backends[backend], PagedAttention)
        own: list[Any] = (arrays if is_paged else states) if has_cache else [None]
        layer_context = context.for_layer(n, group, backend, weights.adapters[n])
        if any(inside := route.parts_of(n)):
            inputs = weights.layers[n], x, own[array], layer_context
            steering = extras.steering if inside[1] else None
            results = parts.probed_layers[n](inside, *inputs, steering, np.int32(n))
            x, own[array], chosen, found = results
            choices += chosen
            residuals |= {Site(n, part): each for part, each in found.items()}
            continue
        if last is None or n < depth - 1 or structure.layers[n] != structure.layers[-1]:
            x, own[array], chosen = parts.layers[n](weights.layers[n], x, own[array], layer_context)
            choices += chosen
            continue
        own[array] = parts.store_layer(weights.layers[n], x, own[array], layer_context)
        if last.buffer is not None:
            smaller = weights.stem, context.block_tables, last_sampled, last.buffer, ExtraInputs()
            _, context, _ = parts.embed_inputs(len(last.indices), *smaller)
            layer_context = context.for_layer(n, group, backend, weights.adapters[n])
            rows = functions.rows_at(x, last.indices)
            inputs = weights.layers[n], rows, own[array], layer_context
            rows, own[array], _ = parts.layers[n](*inputs)
            x = functions.with_rows(x, last.indices, rows)
    residuals[Site(depth)] = x = steered(x, depth)
    hidden = parts.sampled_hidden_states(weights.norm, x, draws)
    is_whole = structure.routed and len(choices) == structure.routed.layers
    cache = KVCache(arrays, context.block_tables, states)
    routed = parts.stack_choices(choices) if is_whole else None
    return ForwardResult(cache, residuals, hidden, draws, routed)
