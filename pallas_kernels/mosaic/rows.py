"""Reads and writes the rows that a vector of indices picks, inside a Mosaic GPU kernel.

Pallas has no gather, no masked store and no atomic that returns a value, so these are written for
Mosaic's registers. The interpreter cannot run that code, and indexes whole arrays instead.
"""

import collections
import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.mosaic.gpu import utils
from jax.extend.mlir import ir
from jaxlib.mlir.dialects import arith, llvm, vector

from pallas_kernels import mosaic
from pallas_kernels.common import Ref, Target
from pallas_kernels.mosaic import plgpu

THREADS = 128
_COUNT = "atom.acq_rel.gpu.global.add.s32 $0, [$1], 1;"


def kernel(
    target: Target,
    body: Callable[..., None],
    programs: int,
    scratch_types: Sequence[Any] = (),
    reduction_bytes: int = 0,
    **launch: Any,
) -> Callable[..., Any]:
    """Returns a kernel that may use this module. Each program calls body(its number, *refs).

    The interpreter would take whole arrays that several programs write for a race, and knows of no
    atomic that orders them. So there one program does the work of all, each with new buffers.
    """

    def own(*refs: Ref) -> None:
        body(lax.axis_index("program"), *refs)

    def in_turn(*refs: Ref) -> None:
        @pl.loop(0, programs)
        def _(program: jax.Array) -> None:
            pl.run_scoped(functools.partial(body, program, *refs), *scratch_types)

    build = mosaic.kernel(target, reduction_bytes=reduction_bytes)
    if target.interpret:
        return build(in_turn, **launch)  # type: ignore[no-any-return]
    grid = {"grid": (programs,), "grid_names": ("program",)}
    return build(own, scratch_types=scratch_types, **grid, **launch)  # type: ignore[no-any-return]


@dataclasses.dataclass(frozen=True)
class Rows:
    """Moves `count` rows between memory and registers. Nothing checks that one is in bounds.

    An array in memory is a matrix [any, width] without a swizzle, or a vector [any].
    """

    count: int
    layout: Any  # That of a matrix [count, width]. Each register holds a piece of one row.
    target: Target

    def iota(self) -> jax.Array:
        """Numbers the rows: [count]."""
        return iota(self.count, self.layout.reduce(1), self.target)

    def spread(self, numbers: jax.Array, width: int) -> jax.Array:
        """Broadcasts a number for each row [count] to [count, width]."""
        return mosaic.spread(numbers, (self.count, width), 0, self.layout)

    def gather(self, source: Ref, index: jax.Array) -> jax.Array:
        """Returns source[index], for index [count]."""
        if self.target.interpret:
            return source[...].at[index].get(mode="fill", wrap_negative_indices=False)  # type: ignore[no-any-return]
        shape, layout = (self.count, *source.shape[1:]), self._layout_of(source)
        # From JAX 0.12, code that might write to an operand is refused.
        only_reads = {"write": False} if hasattr(plgpu.RefType, "write") else {}
        load = plgpu.inline_mgpu(
            arg_types=(plgpu.RefType(**only_reads), self.layout.reduce(1)),
            return_type=plgpu.ShapeDtypeStruct(shape, source.dtype, layout=layout),
        )
        is_signed = utils.is_signed(source.dtype)
        return load(functools.partial(_gather, shape, layout, is_signed))(source, index)  # type: ignore[no-any-return]

    def scatter(self, target: Ref, index: jax.Array, value: jax.Array) -> None:
        """Sets target[index] to value, apart from the rows whose index is negative.

        The program's other threads may not see the result until they `synchronise`.
        """
        if self.target.interpret:
            target[...] = target[...].at[index].set(value, mode="drop", wrap_negative_indices=False)
            return
        layout = self._layout_of(target)
        store = plgpu.inline_mgpu(arg_types=(plgpu.RefType(), self.layout.reduce(1), layout))
        store(_scatter)(target, index, plgpu.layout_cast(value, layout))

    def any_in_warp(self, flags: jax.Array) -> jax.Array:
        """Returns whether any of the flags [count] that a thread's warp holds is set.

        Warps may disagree, so what depends on the result must have no barrier. Pallas's own stores
        have them.
        """
        if self.target.interpret:
            return flags.any()
        answer = plgpu.ShapeDtypeStruct((), jnp.bool_, layout=plgpu.Layout.WG_SPLAT(()))
        vote = plgpu.inline_mgpu(arg_types=(self.layout.reduce(1),), return_type=answer)
        return vote(_any_in_warp)(flags)  # type: ignore[no-any-return]

    def _layout_of(self, array: Ref) -> Any:
        return self.layout if len(array.shape) == 2 else self.layout.reduce(1)


def iota(length: int, layout: Any, target: Target) -> jax.Array:
    """Returns the numbers below `length`. Unlike Pallas's, they are never hoisted out of a loop."""
    if target.interpret:
        return jnp.arange(length)
    numbers = plgpu.ShapeDtypeStruct((length,), jnp.int32, layout=layout)
    return plgpu.inline_mgpu(return_type=numbers)(functools.partial(_iota, numbers))()  # type: ignore[no-any-return]


def synchronise(target: Target) -> None:
    """Lets each of a program's threads see what the others have stored or acquired."""
    if not target.interpret:
        plgpu.inline_mgpu()(lambda _: mgpu.warpgroup_barrier())()


def by_thread(target: Target) -> Rows:
    """Returns the `Rows` that gives each of a program's threads one row."""
    tiling = plgpu.Tiling(((THREADS, 2), (32, 2)))
    layout = plgpu.Layout.TILED(tiling, warp_dims=(-4,), lane_dims=(-2,), vector_dim=-1)
    return Rows(THREADS, layout, target)


def arrive(counters: Ref, index: jax.Array, target: Target) -> jax.Array:
    """Adds one to counters[index], and returns what they were. A negative index gives -1.

    The indices [THREADS] are distinct, and laid out `by_thread`. After `synchronise`, a program
    sees all that the programs which arrived earlier at these counters had stored before they did.
    """
    rows = by_thread(target)
    if target.interpret:
        earlier = rows.gather(counters, index)
        rows.scatter(counters, index, earlier + 1)
        return jnp.where(index < 0, -1, earlier)
    layout = rows.layout.reduce(1)
    count = plgpu.inline_mgpu(
        arg_types=(plgpu.RefType(), layout),
        return_type=plgpu.ShapeDtypeStruct(index.shape, jnp.int32, layout=layout),
    )
    return count(_arrive)(counters, index)  # type: ignore[no-any-return]


def _thread_start(layout: Any, shape: tuple[int, ...]) -> list[Any]:
    """Returns the coordinates of the thread's first number, as int32.

    The thread's own number is read anew. Otherwise the compiler would compute all that follows from
    it only once, and keep that in registers through the loops in between, which have none to spare.
    """
    int32 = ir.IntegerType.get_signless(32)
    thread: Any = llvm.inline_asm(int32, [], "mov.u32 $0, %tid.x;", "=r", has_side_effects=True)
    tiled, start = layout.tiled_tiling_shape, [mgpu.c(0, int32) for _ in shape]
    for dim in reversed((*layout.warp_dims, *layout.lane_dims)):
        size = mgpu.c(tiled[dim] if isinstance(dim, int) else dim.times, int32)
        thread, index = arith.divui(thread, size), arith.remui(thread, size)
        if isinstance(dim, int):
            step = np.zeros(len(layout.registers_shape(shape)), int)
            step[dim] = 1
            for axis, distance in enumerate(layout.tiling.untile_indices(tuple(step.tolist()))):
                start[axis] = arith.addi(start[axis], arith.muli(index, mgpu.c(distance, int32)))
    return start


def _iota(numbers: Any, _: object) -> Any:
    layout = numbers.layout.to_mgpu()
    [first] = _thread_start(layout, numbers.shape)
    result = mgpu.FragmentedArray.splat(first, numbers.shape, layout, is_signed=True)
    for place, register in np.ndenumerate(result.registers):
        [down] = layout.tiling.untile_indices(place)
        steps = [mgpu.c(down + n, first.type) for n in range(layout.vector_length)]
        result.registers[place] = arith.addi(register, vector.from_elements(register.type, steps))
    return result


def _pieces(
    array: Any, index: Any, layout: Any, shape: tuple[int, ...]
) -> Iterator[tuple[Any, list[tuple[tuple[int, ...], Any]]]]:
    """Yields the index of each row that a thread has, with its registers' places and pointers."""
    array_type, long = ir.MemRefType(array.type), ir.IntegerType.get_signless(64)
    element, stride = array_type.element_type, array_type.get_strides_and_offset()[0][0]
    first = utils.memref_ptr(array)
    if len(shape) == 2:
        column = arith.extui(long, _thread_start(layout, shape)[1])
        first = utils.getelementptr(first, [column], element)
    # A register's place says how far it lies from the thread's first, in rows and columns.
    columns = collections.defaultdict(list)
    for place in np.ndindex(layout.registers_shape(shape)):
        down, *across = layout.tiling.untile_indices(place)
        columns[down].append((place, sum(across)))
    for place, register in np.ndenumerate(index.registers):
        row, [down] = vector.extract(register, [], [0]), index.layout.tiling.untile_indices(place)
        offset = arith.muli(arith.extsi(long, row), mgpu.c(stride, long))
        start = utils.getelementptr(first, [offset], element)
        yield row, [(at, utils.getelementptr(start, [n], element)) for at, n in columns[down]]


def _alignment(register: Any) -> int:
    return min(int(utils.bytewidth(register.type)), 16)


def _is_wanted(row: Any) -> Any:
    return arith.cmpi(arith.CmpIPredicate.sge, row, mgpu.c(0, row.type))


def _gather(
    shape: tuple[int, ...], layout: Any, is_signed: bool | None, _: object, source: Any, index: Any
) -> Any:
    zero = mgpu.c(0, ir.MemRefType(source.type).element_type)
    result = mgpu.FragmentedArray.splat(zero, shape, layout.to_mgpu(), is_signed=is_signed)
    for _row, pieces in _pieces(source, index, result.layout, shape):
        for place, pointer in pieces:
            blank = result.registers[place]
            result.registers[place] = llvm.load(blank.type, pointer, alignment=_alignment(blank))
    return result


def _scatter(_: object, target: Any, index: Any, value: Any) -> None:
    for row, pieces in _pieces(target, index, value.layout, value.shape):
        with mgpu.when(_is_wanted(row)):
            for place, pointer in pieces:
                register = value.registers[place]
                llvm.store(register, pointer, alignment=_alignment(register))


def _any_in_warp(_: object, flags: Any) -> Any:
    own = functools.reduce(arith.ori, (vector.extract(f, [], [0]) for f in flags.registers.flat))
    vote: Any = llvm.inline_asm(
        own.type, [own], "vote.sync.any.pred $0, $1, -1;", "=b,b", has_side_effects=True
    )
    return mgpu.FragmentedArray.splat(vote, (), is_signed=False)


def _arrive(_: object, counters: Any, index: Any) -> Any:
    """Counts with an atomic that both releases and acquires, for the whole card.

    A release also covers the stores of other threads that a barrier has ordered before it.
    """
    [(row, [(place, pointer)])] = _pieces(counters, index, index.layout, index.shape)
    mgpu.warpgroup_barrier()
    earlier: Any = llvm.inline_asm(
        row.type,
        [pointer, _is_wanted(row)],
        f"mov.s32 $0, -1; @$2 {_COUNT}",
        "=&r,l,b,~{memory}",
        has_side_effects=True,
    )
    result = index.copy()
    result.registers[place] = vector.broadcast(index.registers[place].type, earlier)
    return result
