"""Vector operations for numba kernels, on raw addresses.

They are written as LLVM's generic vectors, which it turns into AVX-512, AVX2, SSE or NEON as the host allows.
Arguments named `dtype` and `bits` must be compile-time constants.
"""

import inspect
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils, registry
from numba.extending import intrinsic

# A tile is HEIGHT rows of LANES elements. Heights of 4 and 16 were both slower, by up to a third.
HEIGHT, LANES = 8, 16
_AHEAD = 512  # bytes
_I32, _I64 = ir.IntType(32), ir.IntType(64)
_STORED = {
    "float64": ir.DoubleType(),
    "float32": ir.FloatType(),
    "float16": ir.IntType(16),
    "bfloat16": ir.IntType(16),
}
_BYTES = {"float64": 8, "float32": 4, "float16": 2, "bfloat16": 2}
_CONSTANTS = ("dtype", "bits")


def converts_float16() -> bool:
    """Returns whether this processor converts float16 by itself.

    Every aarch64 does. An x86 without F16C would need a library routine that numba does not link.
    """
    triple, _, features = registry.cpu_target.target_context.codegen().magic_tuple()
    return not triple.startswith("x86") or "+f16c" in features


def _operation(emit: Callable[..., Any]) -> Any:
    """Makes `emit(builder, …)` callable from a kernel. What it returns, if anything, is an int64."""
    names = list(inspect.signature(emit).parameters)[1:]

    def typer(_: Any, *given: Any) -> Any:
        fixed = {name: kind for name, kind in zip(names, given, strict=True) if name in _CONSTANTS}
        if not all(isinstance(kind, types.Literal) for kind in fixed.values()):
            return None

        def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            constants = {name: kind.literal_value for name, kind in fixed.items()}
            arguments = dict(zip(names, values, strict=True)) | constants
            return emit(builder, **arguments) or _I64(0)

        return types.int64(*(fixed.get(name, types.int64) for name in names)), generate

    typer.__signature__, typer.__name__ = inspect.signature(emit), emit.__name__  # type: ignore[attr-defined]
    return intrinsic(prefer_literal=True)(typer)


def _load(builder: Any, kind: Any, address: Any) -> Any:
    return builder.load(builder.inttoptr(address, kind.as_pointer()), align=1)


def _store(builder: Any, value: Any, address: Any) -> None:
    builder.store(value, builder.inttoptr(address, value.type.as_pointer()), align=1)


def _prefetch(builder: Any, address: Any) -> None:
    kind = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, _I32, _I32, _I32])
    function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
    builder.call(function, [builder.inttoptr(address, cgutils.voidptr_t), _I32(0), _I32(3), _I32(1)])


def _pick(builder: Any, first: Any, second: Any, lanes: Any) -> Any:
    return builder.shuffle_vector(first, second, ir.Constant(ir.VectorType(_I32, len(lanes)), list(lanes)))


def _widened(builder: Any, dtype: str, vector: Any) -> Any:
    """Converts half types, which are loaded as integers, to float32."""
    lanes = vector.type.count
    if _BYTES[dtype] > 2:
        return vector
    floats, words = ir.VectorType(ir.FloatType(), lanes), ir.VectorType(_I32, lanes)
    if dtype == "bfloat16":
        return builder.bitcast(builder.shl(builder.zext(vector, words), words([16] * lanes)), floats)
    return builder.fpext(builder.bitcast(vector, ir.VectorType(ir.HalfType(), lanes)), floats)


def _add_to(builder: Any, vector: Any, address: Any) -> None:
    _store(builder, builder.fadd(_load(builder, vector.type, address), vector), address)


def _transposed(builder: Any, vectors: list[Any], rows: int) -> list[Any]:
    """Puts a matrix of `rows` rows, spread over the vectors, in column order: a perfect shuffle for each bit."""
    half = len(vectors) // 2
    zips = [[lane // 2 + start + lane % 2 * LANES for lane in range(LANES)] for start in (0, LANES // 2)]
    for _ in range(rows.bit_length() - 1):
        vectors = [
            _pick(builder, a, b, lanes)
            for a, b in zip(vectors[:half], vectors[half:], strict=True)
            for lanes in zips
        ]
    return vectors


def _row_addresses(builder: Any, address: Any, step: Any, rows: Any) -> list[Any]:
    """Returns the address of each row of a tile.

    Rows past the last real one stand for it, so that a short tile needs no code of its own.
    """
    last = builder.sub(rows, _I64(1))
    numbers = [builder.select(builder.icmp_signed("<", _I64(n), rows), _I64(n), last) for n in range(HEIGHT)]
    return [builder.add(address, builder.mul(number, step)) for number in numbers]


def _index(builder: Any, indices: Any, position: Any) -> Any:
    return builder.zext(_load(builder, _I32, builder.add(indices, builder.mul(position, _I64(4)))), _I64)


index = _operation(_index)


@_operation
def move_column(
    builder: Any, bits: int, source: Any, step: Any, rows: Any, target: Any, target_step: Any
) -> None:
    column = [_load(builder, ir.IntType(bits), row) for row in _row_addresses(builder, source, step, rows)]
    _store_rows(builder, column, target, target_step, rows)


@_operation
def clear(builder: Any, address: Any, size: Any) -> None:
    cgutils.memset(builder, builder.inttoptr(address, cgutils.voidptr_t), size, 0)


@_operation
def add_column(builder: Any, dtype: str, source: Any, step: Any, rows: Any, sums: Any) -> None:
    column = ir.VectorType(_STORED[dtype], HEIGHT)(ir.Undefined)
    for lane, row in enumerate(_row_addresses(builder, source, step, rows)):
        column = builder.insert_element(column, _load(builder, _STORED[dtype], row), _I32(lane))
    _add_to(builder, _widened(builder, dtype, column), sums)


@_operation
def add_tile(builder: Any, dtype: str, source: Any, step: Any, rows: Any, indices: Any, sums: Any) -> None:
    """Adds each column of a HEIGHT × LANES tile to the vector of `sums` that its index names."""
    addresses = _row_addresses(builder, source, step, rows)
    tile = [
        _widened(builder, dtype, _load(builder, ir.VectorType(_STORED[dtype], LANES), at)) for at in addresses
    ]
    for address in addresses:  # the hardware's own prefetcher loses track of this many rows
        _prefetch(builder, builder.add(address, _I64(_AHEAD)))
    columns = _transposed(builder, tile, HEIGHT)
    for column in range(LANES):
        which, start = divmod(column * HEIGHT, LANES)
        offset = builder.mul(_index(builder, indices, _I64(column)), _I64(HEIGHT * max(4, _BYTES[dtype])))
        vector = _pick(builder, columns[which], columns[which], range(start, start + HEIGHT))
        _add_to(builder, vector, builder.add(sums, offset))


def _store_rows(builder: Any, tile: list[Any], target: Any, step: Any, rows: Any) -> None:
    pairs = list(zip(tile, _row_addresses(builder, target, step, rows), strict=True))
    for vector, address in reversed(pairs):  # the last real row is written after those that stand for it
        _store(builder, vector, address)


@_operation
def rows_to_table(builder: Any, bits: int, source: Any, step: Any, rows: Any, table: Any) -> None:
    """Writes the columns of a HEIGHT × LANES tile one after another."""
    kind = ir.VectorType(ir.IntType(bits), LANES)
    tile = [_load(builder, kind, row) for row in _row_addresses(builder, source, step, rows)]
    for n, vector in enumerate(_transposed(builder, tile, HEIGHT)):
        _store(builder, vector, builder.add(table, _I64(n * LANES * bits // 8)))


@_operation
def table_to_rows(builder: Any, bits: int, table: Any, target: Any, step: Any, rows: Any) -> None:
    """Reads columns that lie one after another, and writes them as a HEIGHT × LANES tile."""
    kind = ir.VectorType(ir.IntType(bits), LANES)
    vectors = [_load(builder, kind, builder.add(table, _I64(n * LANES * bits // 8))) for n in range(HEIGHT)]
    _store_rows(builder, _transposed(builder, vectors, LANES), target, step, rows)


@_operation
def gather_tile(builder: Any, bits: int, table: Any, indices: Any, target: Any, step: Any, rows: Any) -> None:
    """Writes a HEIGHT × LANES tile whose columns are the vectors of `table` that the indices name."""
    offsets = [builder.mul(_index(builder, indices, _I64(n)), _I64(HEIGHT * bits // 8)) for n in range(LANES)]
    vectors = [
        _load(builder, ir.VectorType(ir.IntType(bits), HEIGHT), builder.add(table, at)) for at in offsets
    ]
    while len(vectors) > HEIGHT:
        pairs = zip(vectors[::2], vectors[1::2], strict=True)
        vectors = [_pick(builder, a, b, range(2 * a.type.count)) for a, b in pairs]
    _store_rows(builder, _transposed(builder, vectors, LANES), target, step, rows)
