"""Decodes quantised weights in a card's registers, two 16-bit floats at a time.

A thread reads eight consecutive codes of a row, and the eight inputs that they multiply. The
tensor cores expect a thread's numbers at other places in the row. That does no harm, since a sum
does not depend on its order, so long as both operands are in the same one.

Pallas cannot treat a register as a pair of numbers, so this file writes PTX instructions. Under
the interpreter it does the same arithmetic with arrays.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.mosaic import gpu as mgpu
from jax.extend.mlir import ir
from jaxlib.mlir.dialects import llvm, vector

from pallas_kernels import mosaic
from pallas_kernels.common import Ref
from pallas_kernels.mosaic import plgpu
from pallas_kernels.mosaic.product import Product
from pallas_kernels.quantised import Code
from pallas_kernels.quantised.matrix import NVFP4_GROUP

UNIT = 32  # The inputs of a row that four neighbouring threads hold between them.
# A thread holds the same rows' scales as it has columns of a result, but each in a vector of its
# own, since they do not lie side by side in memory.
SCALES = plgpu.Layout.TILED(
    plgpu.Tiling(((32,), (8,), (2,), (1,))), (-4,), (plgpu.Replicated(8), -3), -1
)
Word = Any  # A 32-bit register, or a Python integer.


def inputs(product: Product, x: Ref) -> jax.Array:
    """Reads x [tile, any] as the left operand, in the order in which `weights` has its inputs."""
    tiling = plgpu.Tiling(((8, UNIT), (8,)))
    layout = plgpu.Layout.TILED(tiling, (plgpu.Replicated(4),), (-3, -2), -1)
    values = mosaic.load(x, layout)
    if product.target.interpret:
        return values

    def regrouped(_: object, values: Any) -> Any:
        words = np.array([_words(each) for each in values.registers.flat], object)
        # An instruction takes two words of each of two rows, which are eight rows apart.
        words = words.reshape(x.shape[0] // 16, 2, -1, 2).transpose(0, 2, 3, 1)
        return _operand(words, x.shape, product.left, values.mlir_dtype)

    result = plgpu.ShapeDtypeStruct(x.shape, x.dtype, layout=product.left)
    return plgpu.inline_mgpu(arg_types=(layout,), return_type=result)(regrouped)(values)  # type: ignore[no-any-return]


def codes_layout(code: Code) -> Any:
    """Returns the layout in which `weights` takes codes [rows, bytes]."""
    size = UNIT * code.bits // 8
    tiling = plgpu.Tiling(((32, size), (8, size), (size // 4,)))
    return plgpu.Layout.TILED(tiling, (-5,), (-3, -2), -1)


def byte_scales_layout(groups: int) -> Any:
    """Returns the layout of NVFP4's scales [rows, groups]. A row's four threads all hold them."""
    tiling = plgpu.Tiling(((32, groups), (8, groups)))
    return plgpu.Layout.TILED(tiling, (-4,), (-2, plgpu.Replicated(4)), -1)


def weights(
    product: Product, code: Code, codes: jax.Array, zeros: Any = None, byte_scales: Any = None
) -> jax.Array:
    """Maps codes [rows, bytes] to the right operand [inputs, rows].

    Integers have their zeros [rows] taken off, and NVFP4 is multiplied by its `byte_scales`
    [rows, groups]. Other scales are left out, so only the values of NF4 are rounded.
    """
    rows, length = codes.shape
    shape = length * 8 // code.bits, rows
    if product.target.interpret:
        if code.bits == 8:
            values = code.decode(codes)
        else:  # A kernel may hold no table as an array.
            each = jnp.stack([codes & 15, codes >> 4], axis=2).reshape(rows, -1)
            values = jnp.select([each == n for n in range(16)], list(code.values))
        if byte_scales is not None:
            values *= jnp.repeat(Code.E4M3.decode(byte_scales), NVFP4_GROUP, axis=1)
        return jnp.asarray(values - (0 if zeros is None else zeros[:, None]), product.dtype).T
    dtype = jnp.dtype(product.dtype)
    decode = _DECODERS.get(code) or functools.partial(_looked_up, code.values.astype(dtype))

    def decoded(_: object, codes: Any, other: Any = None) -> Any:
        pairs = []
        for n, row in enumerate(codes.registers.reshape(rows // 32, -1)):
            others = [] if other is None else _words(other.registers.flat[n])
            zero = 0 if zeros is None else others[0]
            own = [decode(dtype, word, zero) for each in row for word in _words(each)]
            pairs.append(own if byte_scales is None else _times_scales(dtype, own, others))
        words = np.array(pairs, object).reshape(rows // 32, -1, 2).swapaxes(0, 1)
        half = ir.F16Type.get() if dtype == jnp.float16 else ir.BF16Type.get()
        return _operand(words, shape, product.right, half)

    given = [(codes, codes_layout(code))]
    if zeros is not None:
        given.append((zeros.astype(jnp.int32), product.right.reduce(0)))
    elif byte_scales is not None:
        given.append((byte_scales, byte_scales_layout(byte_scales.shape[1])))
    arguments, layouts = zip(*given, strict=True)
    result = plgpu.ShapeDtypeStruct(shape, dtype, layout=product.right)
    return plgpu.inline_mgpu(arg_types=layouts, return_type=result)(decoded)(*arguments)  # type: ignore[no-any-return]


def scaled(product: Product, sums: jax.Array, scales: jax.Array) -> jax.Array:
    """Multiplies the columns of sums [tile, rows] by scales [rows], whose layout is `SCALES`."""
    scales, layout = scales.astype(jnp.float32), product.result.reduce(0)

    def paired(_: object, scales: Any) -> Any:
        singles = [vector.extract(each, [], [0]) for each in scales.registers.flat]
        pair = ir.VectorType.get((2,), scales.mlir_dtype)
        pairs = [vector.from_elements(pair, singles[n : n + 2]) for n in range(0, len(singles), 2)]
        return _array(pairs, scales.shape, layout)

    if not product.target.interpret:
        result = plgpu.ShapeDtypeStruct(scales.shape, jnp.float32, layout=layout)
        scales = plgpu.inline_mgpu(arg_types=(SCALES,), return_type=result)(paired)(scales)
    return sums * mosaic.spread(scales, sums.shape, 1, product.result)


# Each decoder maps a word of codes to pairs of floats. Repeated work on the zero is compiled once.


def _uint4(dtype: Any, word: Word, zero: Word) -> list[Word]:
    upper, bias = _ptx("shr.u32", word, 4), _pair(_bias(dtype), dtype)
    spread = (_permute(word, upper, 0x0400 + 0x0101 * n) for n in range(4))
    return [_minus(dtype, _and_or(each, 0x000F000F, bias), zero) for each in spread]


def _uint8(dtype: Any, word: Word, zero: Word) -> list[Word]:
    if dtype == jnp.float16:
        bias = _pair(_bias(dtype), dtype)
        return [_minus(dtype, _permute(word, bias, places), zero) for places in (0x5150, 0x5352)]
    # A bfloat16 has no room for a bias beside eight bits, so the difference is taken in float32.
    bias, places = int(np.float32(2**23).view(np.uint32)), range(0x7650, 0x7654)
    zero = _ptx("or.b32", zero, bias)
    singles = [_ptx("sub.f32", _permute(word, bias, each), zero) for each in places]
    return [_permute(singles[n], singles[n + 1], 0x7632) for n in (0, 2)]


def _e4m3(dtype: Any, word: Word, _: Word) -> list[Word]:
    """Moves each field to its place in the wider float, and then makes up for that one's bias."""
    wide = jnp.finfo(dtype)
    shift, factor = wide.nmant - 3, _pair(2.0 ** (-6 - wide.minexp), dtype)
    fields = (0x8000 | 0x7F << shift) * 0x10001
    with_signs = (_permute(word, 0, places) for places in (0x9180, 0xB3A2))
    moved = (_ptx("and.b32", _ptx("shl.b32", each, shift), fields) for each in with_signs)
    return [_fma(dtype, each, factor, 0) for each in moved]


def _looked_up(table: Any, _: Any, word: Word, __: Word) -> list[Word]:
    """Looks up the lower and the upper bytes of 16 floats, for four codes at a time."""
    planes = np.ascontiguousarray(table.view(np.uint8).reshape(16, 2).T).view(np.uint32).tolist()
    # A permutation picks among eight bytes. A code's top bit then picks between two such results.
    within = _ptx("and.b32", word, 0x77777777)
    between = _and_or(_ptx("shr.u32", word, 1), 0x44444444, 0x32103210)
    pairs = []
    for byte, half in (within, between), [_ptx("shr.u32", each, 16) for each in (within, between)]:
        lower, upper = (
            _permute(_permute(a, b, byte), _permute(c, d, byte), half) for a, b, c, d in planes
        )
        pairs += [_permute(lower, upper, places) for places in (0x5140, 0x7362)]
    return pairs


_DECODERS: dict[Code, Any] = {Code.UINT4: _uint4, Code.UINT8: _uint8, Code.E4M3: _e4m3}


def _times_scales(dtype: Any, units: list[list[Word]], scales: list[Word]) -> list[list[Word]]:
    """Multiplies a thread's pairs in each unit of a row by their scale, given words of e4m3.

    A unit has two groups, and each lies with two of the four threads. The products are exact, since
    they have at most six significant bits, and lie from 2^-10 to 2,688.
    """
    second = _ptx("and.b32", _ptx("shr.u32", _ptx("mov.u32", last=", %laneid"), 1), 1)
    own_twice = _ptx("mad.lo.u32", second, 0x1111, 0x2200)
    factors = [pair for word in scales for pair in _e4m3(dtype, _permute(word, 0, own_twice), 0)]
    each = zip(units, factors, strict=True)
    return [[_fma(dtype, pair, factor, 0) for pair in unit] for unit, factor in each]


def _bias(dtype: Any) -> float:
    """Returns the float to whose lowest bits an integer can be added as it is."""
    return float(2 ** jnp.finfo(dtype).nmant)


def _minus(dtype: Any, biased: Word, zero: Word) -> Word:
    """Takes the bias and an integer zero off a pair of floats, which is exact."""
    negated = _ptx("mad.lo.u32", zero, 0x10001, _pair(-_bias(dtype), dtype))
    return _fma(dtype, biased, _pair(1, dtype), negated)


def _pair(number: float, dtype: Any) -> int:
    return int(np.full(2, number, dtype).view(np.uint32)[0])


def _fma(dtype: Any, *pairs: Word) -> Word:
    return _ptx("fma.rn.f16x2" if dtype == jnp.float16 else "fma.rn.bf16x2", *pairs)


def _permute(low: Word, high: Word, places: Word) -> Word:
    """Picks four of two words' bytes, by the digits of `places`. Adding 8 picks a byte's sign."""
    return _ptx("prmt.b32", low, high, places)


def _and_or(word: Word, kept: int, added: int) -> Word:
    return _ptx("lop3.b32", word, kept, added, last=", 0xEA")


def _ptx(instruction: str, *sources: Word, last: str = "") -> Word:
    word = ir.IntegerType.get_signless(32)
    registers = [mgpu.c(each, word) if isinstance(each, int) else each for each in sources]
    operands = ", ".join(f"${n}" for n in range(1 + len(sources)))
    text = f"{instruction} {operands}{last};"
    return llvm.inline_asm(word, registers, text, "=r" + ",r" * len(sources))


def _words(register: Any) -> list[Word]:
    """Cuts one of Mosaic's vectors into 32-bit registers."""
    count = register.type.shape[0] * register.type.element_type.width // 32
    words = vector.bitcast(ir.VectorType.get((count,), ir.IntegerType.get_signless(32)), register)
    return [vector.extract(words, [], [n]) for n in range(count)]


def _operand(words: Any, shape: tuple[int, ...], layout: Any, half: Any) -> Any:
    """Makes Mosaic's array of 16-bit floats, from the words that a thread holds of it."""
    pair = ir.VectorType.get((2,), half)
    return _array([llvm.bitcast(pair, word) for word in words.flat], shape, layout)


def _array(vectors: list[Any], shape: tuple[int, ...], layout: Any) -> Any:
    layout = layout.to_mgpu()
    registers = np.array(vectors, object).reshape(layout.registers_shape(shape))
    return mgpu.FragmentedArray(_registers=registers, _layout=layout, _is_signed=None)
