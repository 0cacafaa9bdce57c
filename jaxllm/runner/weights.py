"""Owns the model's weights: lends them to a trainer, replaces, offloads and reads them."""

import weakref
from collections.abc import Iterator, Mapping
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from jaxllm._utils.arrays import check_floats, on_host
from jaxllm._utils.flax import nnx
from jaxllm.errors import VLLMValidationError
from jaxllm.models.base import Model
from jaxllm.models.formats import Quantised, is_packed
from jaxllm.models.layers.common import Constant, modules
from jaxllm.models.loader import loading, places
from jaxllm.models.loader.sharding import Sharded
from jaxllm.models.names import usual_name
from jaxllm.models.parallel.placement import AXIS, Placement
from jaxllm.models.training.structure import first_difference

T = TypeVar("T")

CLOSED = "The engine is closed. Make a new one."

# Maps a leaf to its whole new array, or to some of its checkpoint's tensors by name.
Update = dict[int, Any]


class WeightStore:
    """Holds an engine's weights, on the devices or, during sleep, on the host.

    A leaf is a weight's index in `places.numbered`. One weight may fuse several of a checkpoint's
    tensors.
    """

    def __init__(self, sharded: Sharded, arrays: list[Any], placement: Placement) -> None:
        self.arrays = arrays  # Each leaf's stacked weight, or None if it is not on the device.
        self.version = 0  # Changes whenever `arrays` does.
        self.sharded = sharded
        self.skeleton = model = sharded.whole
        self._types, self._indices = places.numbered(model)
        self._formats = places.formats(model)
        self._splits, self.placement = sharded.splits, placement
        self._shared = False  # Whether a caller may hold the arrays, and so donate them.
        self._closed = False
        self._unfinished: set[str] = set()  # The tensors that an interrupted update did not reach.
        # For each sleeping leaf, its shards' host copies and a weak reference to its old array.
        self._parked: dict[int, tuple[list[Any], weakref.ref[Any]]] = {}
        # For each leaf whose array is gone, the new tensors that have arrived so far.
        self._partial: dict[int, dict[str, NDArray[Any]]] = {}
        self._base_prefix, self._tied = model.base_prefix, model.generates and not model.lm_head
        self._places = places.places(model)
        self._by_usual_name = {usual_name(name): name for name in self._places}
        self._stacks = {
            usual_name(name): place
            for name, place in places.places(model, lambda _: True).items()
            if name not in self._places
        }
        # No trainer can give these back, and they are tiny, so they stay on the device in sleep.
        scales = (layer.kv_scales for layer in self._indices.layers)
        self._constants = set(jax.tree.leaves([*scales, *modules(self._indices, Constant)]))
        self._names: dict[int, list[str]] = {}
        for name, place in self._places.items():
            self._names.setdefault(place.leaf, []).append(name)

    def lend(self) -> Model:
        """Returns a new module on the engine's own arrays, or on copies if they are sharded."""
        self.check()
        if not (self.placement.is_single or all(format.trainable for format in self._formats)):
            raise RuntimeError(
                "Quantised weights have no gradients under tensor parallelism. Train an adapter "
                "with an engine on one device, and pass it to this one."
            )
        if self.placement.is_single:
            self._widen()
            self._shared = True
        model: Model = jax.tree.map(self._lent, self._indices)
        for constant in list(modules(model, Constant)):
            constant.fix()
        return model

    def beside_lent(self, tree: T) -> T:
        """Puts the whole of some arrays on each device that `lend` puts the model on."""
        mesh, _ = self.placement.given or (self.placement.mesh, AXIS)
        where = (
            self.placement.everywhere
            if self.placement.is_single
            else jax.NamedSharding(mesh, jax.P())
        )
        placed: T = jax.device_put(tree, where)
        return placed

    def _widen(self) -> None:
        """Gives a trainer's dtype to weights that were kept in 16 bits for the native kernels."""
        for leaf, format in enumerate(self._formats):
            if is_gone(stored := self.arrays[leaf]):
                continue
            with jax.ensure_compile_time_eval():  # The caller may be inside a jitted function.
                wide = jax.block_until_ready(format.widened(stored))
            if wide is not stored:
                self.version += 1
                self.arrays[leaf] = wide

    def _lent(self, leaf: int) -> Any:
        """Returns the array that a trainer gets for a leaf.

        A sharded weight is joined and placed anew, because the shards' parts interleave fused
        tensors and repeat heads, and a trainer needs neither.
        """
        if self.placement.is_single:
            return self.arrays[leaf]
        whole, split, spec = self._on_host(leaf), self._splits[leaf], jax.P()
        mesh, axes = self.placement.given or (self.placement.mesh, AXIS)
        if split and not whole.shape[split.axis] % self.placement.shards:
            spec = jax.P(*[None] * split.axis, axes)
        return jax.device_put(whole, jax.NamedSharding(mesh, spec))

    def check(self) -> None:
        """Raises unless all the weights are on the device."""
        if self._closed:
            raise RuntimeError(CLOSED)
        self._check_whole()
        if self._parked:
            raise RuntimeError("The weights are asleep on the host. Call wake_up().")
        if self._shared and (gone := [n for n, array in enumerate(self.arrays) if is_gone(array)]):
            names = [
                name
                for leaf in gone
                for name in self._names[leaf]
                if name not in self._partial.get(leaf, ())
            ]
            raise RuntimeError(
                f"The engine lacks {len(names)} tensors, such as {names[0]}: they were donated, or "
                "dropped by sleep(level=2). Pass the current weights to update_weights()."
            )

    def _check_whole(self) -> None:
        if self._unfinished:
            raise RuntimeError(
                f"update_weights() was cut short before {min(self._unfinished)}, "
                "so the weights are part old and part new. Call it again with the same weights."
            )

    @property
    def lacks_weights(self) -> bool:
        return bool(self._unfinished) or any(map(is_gone, self.arrays))

    @property
    def names(self) -> list[str]:
        return list(self._places)

    def holds(self, key: str, tensor: NDArray[Any]) -> bool:
        """Returns whether loading this tensor in place of the model's own would change nothing."""
        if (name := self._resolve(key)) is None or self._places[name].shape != tensor.shape:
            return False
        own, format = self.tensor(name), self._formats[self._places[name].leaf]
        if not format.trainable:  # It is rounded by rows, so small blocks spare the device.
            blocks = np.array_split(tensor, tensor.size // 2**20 + 1)
            encoded = (jax.device_get(format.encode(jnp.asarray(block))) for block in blocks)
            return np.array_equal(own, np.concatenate(list(map(format.dequantize, encoded))))
        narrower = min(own.dtype, tensor.dtype, key=lambda dtype: dtype.itemsize)
        return np.array_equal(own.astype(narrower), tensor.astype(narrower))

    def _resolve(self, key: str) -> str | None:
        """Returns the model's name for a checkpoint's tensor, or None if it has no such tensor."""
        usual = usual_name(str(key))
        if usual == "lm_head.weight" and self._tied:
            return str(self.skeleton.stem.embedding.weight.parts[0][0])
        spellings = key, f"{self._base_prefix}{key}", self._by_usual_name.get(usual)
        return next((name for name in spellings if name in self._places), None)

    def tensor(self, name: str) -> NDArray[Any]:
        """Returns one tensor on the host, laid out as in a checkpoint or as a stack of experts."""
        if name not in self._places and (stack := self._stacks.get(usual_name(name))):
            return self._on_host(stack.leaf).reshape(stack.shape)
        return self._part(name, self._on_host(self._places[name].leaf))

    def tensors(self, *, packed: bool = False, stacked: bool = False) -> Iterator[tuple[str, Any]]:
        """Yields the name and a host copy of every tensor, laid out as in a checkpoint.

        With `packed`, each of `quantised_formats` is a `QuantisedMatrix` instead. With `stacked`,
        one tensor holds a matrix of all a layer's experts.
        """
        self._check_whole()
        stacks = {place.leaf: (name, place) for name, place in self._stacks.items() if stacked}
        for leaf, names in self._names.items():
            if packed and (format := self._formats[leaf]).is_shard_independent:
                weight = self._packed(leaf)
                yield from ((name, format.piece(weight, self._places[name].rows)) for name in names)
                continue
            whole = self._on_host(leaf)
            if leaf in stacks:
                yield stacks[leaf][0], whole.reshape(stacks[leaf][1].shape)
                continue
            yield from ((name, np.ascontiguousarray(self._part(name, whole))) for name in names)

    def quantised_formats(self) -> dict[str, Quantised]:
        """Returns the format of each tensor that is held as a `QuantisedMatrix`."""
        found = {n: self._formats[p.leaf].format_of(p.rows) for n, p in self._places.items()}
        return {name: format for name, format in found.items() if isinstance(format, Quantised)}

    def _part(self, name: str, whole: NDArray[Any]) -> NDArray[Any]:
        place = self._places[name]
        if not place.transposed:
            return whole[place.rows].reshape(place.shape)
        return whole[place.rows].reshape(*place.shape[:-2], -1, place.shape[-2]).swapaxes(-1, -2)

    def _on_host(self, leaf: int) -> NDArray[Any]:
        """Returns a leaf's whole weight on the host, dequantised and with its shards joined."""
        if self._formats[leaf].is_shard_independent:
            return self._formats[leaf].dequantize(self._packed(leaf))
        parts = list(map(self._formats[leaf].dequantize, self._host_parts(leaf)))
        split = self._splits[leaf]
        return split.whole(parts) if split else np.asarray(parts[0])

    def _packed(self, leaf: int) -> Any:
        """Returns the whole of a weight whose format is the same for any number of shards."""
        parts, split = self._host_parts(leaf), self._splits[leaf]
        return self._formats[leaf].whole(parts, split) if split else parts[0]

    def _host_parts(self, leaf: int) -> list[Any]:
        if leaf in self._parked:
            return self._parked[leaf][0]
        if is_gone(self.arrays[leaf]):
            self.check()
        return self.placement.host_parts(self.arrays[leaf])

    def checked(self, weights: Any) -> Update:
        """Validates what `as_tensors_or_tree` gave, and returns an update for `apply`.

        It changes nothing.
        """
        if isinstance(weights, Mapping) and not any(
            isinstance(v, Mapping) for v in weights.values()
        ):
            return self._by_name(weights)
        update = self._by_path(weights)
        if isinstance(weights, nnx.Module) and (path := first_difference(weights, self.skeleton)):
            problem = "differs from the engine's model, of which only weights can be replaced"
            raise _bad(path, f"{problem}. Build an engine with hf_overrides")
        if isinstance(weights, nnx.Module):
            pairs = zip(modules(self._indices, Constant), modules(weights, Constant), strict=True)
            update |= {int(own.weight.get_value()): np.asarray(its()) for own, its in pairs}
        return update

    def _by_path(self, tree: Any) -> Update:
        leaves = dict(_paths(self._indices))
        update = {}
        for path, array in _paths(tree):
            if path not in leaves:
                raise _bad(path, "is no weight of this model. Give one like llm.model")
            if is_packed(array):
                self._check_packed(path, array, leaves[path])
            else:
                check_floats(path, array)
                _check_shape(path, array, self._types[leaves[path]].shape)
            update[leaves[path]] = array
        return update

    def _check_packed(self, path: str, weight: Any, leaf: int) -> None:
        """Accepts a quantised weight that this engine, or one like it, has lent."""

        def layout(tree: Any) -> Any:
            return jax.tree.structure(tree), [(a.shape, a.dtype) for a in jax.tree.leaves(tree)]

        if not self.placement.is_single or layout(weight) != layout(self._types[leaf]):
            raise _bad(path, "is quantised otherwise than the engine's. Give unquantised tensors")

    def _by_name(self, tensors: Mapping[str, Any]) -> Update:
        update: Update = {}
        for key, tensor in self._unstacked(tensors):
            if (name := self._resolve(key)) is None:
                if self.skeleton.is_needless(str(key)):
                    continue
                raise _bad(key, "is no tensor of this model. Use the names of its checkpoint")
            check_floats(key, tensor)
            _check_shape(key, tensor, self._places[name].shape)
            parts = update.setdefault(self._places[name].leaf, {})
            if name in parts and not np.array_equal(on_host(parts[name]), on_host(tensor)):
                raise _bad(key, f"differs from another that stands for {name}. Give only one")
            parts[name] = tensor
        return update

    def _unstacked(self, tensors: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
        """Yields the tensors by name, with each stack of experts cut into the checkpoint's own."""
        for key, tensor in tensors.items():
            if (stack := self._stacks.get(usual_name(str(key)))) is None:
                yield key, tensor
                continue
            check_floats(key, tensor)
            _check_shape(key, tensor, stack.shape)
            whole = on_host(tensor).reshape(-1, stack.shape[-1])
            yield from ((name, self._part(name, whole)) for name in self._names[stack.leaf])

    def apply(self, update: Update) -> None:
        """Replaces the weights one array at a time, so that the device never holds two models."""
        self._shared = True
        self.version += 1
        given = {
            leaf: list(new) if isinstance(new, dict) else self._names[leaf]
            for leaf, new in update.items()
        }
        self._unfinished.update(*given.values())
        for leaf, new in update.items():
            format = self._formats[leaf]
            if isinstance(new, dict) and (new := self._joined(leaf, new)) is None:
                self._unfinished.difference_update(given[leaf])
                continue
            if not (isinstance(new, jax.Array) or is_packed(new)):
                new = np.array(on_host(new), format.dtype)  # A copy: the CPU may adopt its memory.
            self.arrays[leaf] = loading.stacked(new, format, self._splits[leaf], self.placement)
            self._parked.pop(leaf, None)
            self._partial.pop(leaf, None)
            self._unfinished.difference_update(given[leaf])
        self._widen()  # All at once, so that later updates compile nothing.

    def _joined(self, leaf: int, given: dict[str, Any]) -> Any:
        """Returns a leaf's whole array, or its packed weight, with the given tensors in place.

        If the old array is gone and some parts have yet to come, it keeps the rest and returns
        None.
        """
        names = self._names[leaf]
        parts = self._partial.get(leaf, {}) | {name: on_host(t) for name, t in given.items()}
        if len(parts) == len(names):
            whole = np.empty(self._types[leaf].shape, self._formats[leaf].dtype)
        elif leaf not in self._parked and is_gone(self.arrays[leaf]):
            self._partial[leaf] = {name: part.copy() for name, part in parts.items()}
            return None
        elif (format := self._formats[leaf]).is_shard_independent:
            weight = self._packed(leaf)  # Rounding its other parts again would change them.
            for name, part in parts.items():
                weight = format.replaced(weight, self._places[name].rows, part.astype(format.dtype))
            return weight
        else:
            whole = self._on_host(leaf).copy()
        for name, part in parts.items():
            self._part(name, whole)[...] = part
        return whole

    def release(self, *, keep: bool) -> None:
        """Lets go of the device's arrays. With `keep`, the host gets copies first."""
        self._shared = True
        self.version += 1
        for leaf, array in enumerate(self.arrays):
            if leaf in self._constants and not self._closed:
                continue
            if keep and not is_gone(array):
                self._parked[leaf] = self._host_parts(leaf), weakref.ref(array)
            self.arrays[leaf] = None
        if not keep:
            self._parked.clear()
            self._partial.clear()

    def close(self) -> None:
        """Releases the weights for good.

        Arrays that no caller has had are deleted, in case a traceback refers to them.
        """
        own, self._closed = [] if self._shared else jax.tree.leaves(self.arrays), True
        self.release(keep=False)
        for array in own:
            array.delete()

    def restore(self) -> None:
        """Moves sleeping weights back to the device, reusing any that a trainer has kept alive."""
        self.version += 1
        for leaf, (parts, reference) in list(self._parked.items()):
            if is_gone(array := reference()):
                array = self.placement.stacked(lambda n, to, own=parts: jax.device_put(own[n], to))  # type: ignore[misc]
            self.arrays[leaf] = array
            del self._parked[leaf]


def as_tensors_or_tree(weights: Any) -> Mapping[Any, Any] | nnx.Module:
    """Returns the argument of `LLM.update_weights`, with any pairs gathered in a dict."""
    try:
        return weights if isinstance(weights, Mapping | nnx.Module) else dict(weights)
    except (TypeError, ValueError):
        raise TypeError("update_weights() takes a model, or tensors by name.") from None


def is_gone(array: Any) -> bool:
    """Returns whether an array was released or donated."""
    first = jax.tree.leaves(array)[0] if is_packed(array) else array
    return first is None or (isinstance(first, jax.Array) and first.is_deleted())


def _paths(tree: Any) -> Iterator[tuple[str, Any]]:
    """Yields each leaf with its dotted path, alike for a module, an `nnx.State` or nested dicts."""
    for keys, leaf in jax.tree.leaves_with_path(tree, is_leaf=is_packed):
        yield jax.tree_util.keystr(keys, simple=True, separator=".").removesuffix(".value"), leaf


def _bad(name: str, problem: str) -> VLLMValidationError:
    return VLLMValidationError(f"{name!r} {problem}. Nothing was changed.", parameter="weights")


def _check_shape(name: str, array: Any, shape: tuple[int, ...]) -> None:
    if tuple(array.shape) != shape:
        raise _bad(name, f"has shape {tuple(array.shape)}, but the model needs {shape}")
