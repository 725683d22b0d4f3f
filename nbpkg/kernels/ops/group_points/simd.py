"""Vector operations for numba kernels, on raw addresses.

They are written as LLVM's generic vectors, which it turns into AVX, SSE or NEON as the host allows. Data is shuffled
only within *pieces* of 128 bits, where each of those has one cheap instruction for it. Shuffles across a whole AVX2
register take several.
"""

import inspect
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils, registry
from numba.extending import intrinsic

LANES = 16  # a tile is `height` rows of this many elements
PIECE_BYTES = 16
_I32, _I64 = ir.IntType(32), ir.IntType(64)
_STORED = {
    "float64": ir.DoubleType(),
    "float32": ir.FloatType(),
    "float16": ir.IntType(16),
    "bfloat16": ir.IntType(16),
}
_MOVED = {16: ir.IntType(16), 32: ir.FloatType(), 64: ir.DoubleType()}
_BYTES = {"float64": 8, "float32": 4, "float16": 2, "bfloat16": 2}
_CONSTANTS = ("dtype", "bits", "index_bits", "height")  # arguments that must be known at compile time


@cache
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


def _shuffle(builder: Any, first: Any, second: Any, lanes: Any) -> Any:
    return builder.shuffle_vector(first, second, ir.Constant(ir.VectorType(_I32, len(lanes)), list(lanes)))


def _upcast(builder: Any, dtype: str, vector: Any) -> Any:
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


def _load_each(builder: Any, element: Any, addresses: list[Any]) -> Any:
    """Returns a vector with an element from each address."""
    vector = ir.VectorType(element, len(addresses))(None)
    for lane, address in enumerate(addresses):
        vector = builder.insert_element(vector, _load(builder, element, address), _I32(lane))
    return vector


def _load_pieces(builder: Any, element: Any, lanes: int, width: int, address: Any, count: int) -> list[Any]:
    """Loads `count` elements of `width` bytes, as vectors of `lanes` each."""
    starts = [builder.add(address, _I64(n * width)) for n in range(0, count, lanes)]
    return [_load(builder, ir.VectorType(element, lanes), start) for start in starts]


def _concat(builder: Any, pieces: Sequence[Any]) -> Any:
    while len(pieces) > 1:
        pairs = zip(pieces[::2], pieces[1::2], strict=True)
        pieces = [_shuffle(builder, a, b, range(2 * a.type.count)) for a, b in pairs]
    return pieces[0]


def _transpose_two_squares(builder: Any, vectors: list[Any]) -> list[Any]:
    """Transposes two square matrices that are side by side, with a perfect shuffle for each bit of their size."""
    side = len(vectors)
    half = side // 2
    zips = [
        [square + start + n + other for square in (0, side) for n in range(half) for other in (0, 2 * side)]
        for start in (0, half)
    ]
    for _ in range(half.bit_length()):
        pairs = zip(vectors[:half], vectors[half:], strict=True)
        vectors = [_shuffle(builder, a, b, lanes) for a, b in pairs for lanes in zips]
    return vectors


def _transpose(builder: Any, lines: list[list[Any]], dtype: str | None = None) -> list[Any]:
    """Returns the columns of a matrix whose rows are lists of pieces. With `dtype`, half types become float32."""
    side = lines[0][0].type.count
    squares = [(top, piece) for piece in range(len(lines[0])) for top in range(0, len(lines), side)]
    columns: list[list[Any]] = [[] for _ in range(side * len(lines[0]))]
    for pair in zip(squares[::2], squares[1::2], strict=True):
        vectors = [_concat(builder, [lines[top + n][piece] for top, piece in pair]) for n in range(side)]
        if dtype:
            vectors = [_upcast(builder, dtype, vector) for vector in vectors]
        for n, vector in enumerate(_transpose_two_squares(builder, vectors)):
            for start, (_, piece) in zip((0, side), pair, strict=True):
                columns[piece * side + n].append(
                    _shuffle(builder, vector, vector, range(start, start + side))
                )
    return [_concat(builder, column) for column in columns]


def _copy_transposed(builder: Any, bits: int, sources: Sequence[Any], targets: Sequence[Any]) -> None:
    """Copies a matrix with a row at each source to its transpose, with a row at each target.

    The first targets are written last, so that a real row overwrites its duplicates.
    """
    side, width = 8 * PIECE_BYTES // bits, bits // 8
    step = side if len(sources) > side else 2 * side
    for first in reversed(range(0, len(targets), step)):  # a few rows at a time, which stay in registers
        starts = [builder.add(source, _I64(first * width)) for source in sources]
        lines = [_load_pieces(builder, _MOVED[bits], side, width, start, step) for start in starts]
        for vector, target in reversed(list(zip(_transpose(builder, lines), targets[first:], strict=False))):
            _store(builder, vector, target)


def _row_addresses(builder: Any, height: int, address: Any, step: Any, rows: Any) -> list[Any]:
    """Returns the address of each row of a tile.

    Rows past the last real one repeat it, so that a short tile needs no code of its own.
    """
    last = builder.sub(rows, _I64(1))
    numbers = [builder.select(builder.icmp_signed("<", _I64(n), rows), _I64(n), last) for n in range(height)]
    return [builder.add(address, builder.mul(number, step)) for number in numbers]


def _index(builder: Any, index_bits: int, indices: Any, position: Any) -> Any:
    address = builder.add(indices, builder.mul(position, _I64(index_bits // 8)))
    return builder.sext(_load(builder, ir.IntType(index_bits), address), _I64)


index = _operation(_index)


def _indexed_points(
    builder: Any, index_bits: int, indices: Any, positions: range, table: Any, gap: Any
) -> list[Any]:
    """Returns the addresses of the points of a table that the indices at these positions name."""
    points = [_index(builder, index_bits, indices, _I64(n)) for n in positions]
    return [builder.add(table, builder.mul(point, gap)) for point in points]


def _next_points(builder: Any, table: Any, point_bytes: int) -> list[Any]:
    return [builder.add(table, _I64(n * point_bytes)) for n in range(LANES)]


@_operation
def any_outside(builder: Any, index_bits: int, indices: Any, count: Any, size: Any) -> Any:
    """Returns 1 if an index is outside [0, size), for then it or `size - 1 - index` has its sign bit set."""
    kind = ir.IntType(index_bits)
    last, signs = builder.trunc(builder.sub(size, _I64(1)), kind), cgutils.alloca_once_value(builder, kind(0))
    # Given an address for each index, LLVM would not see that they are adjacent, and would use a slow gather.
    array = builder.inttoptr(indices, kind.as_pointer())
    with cgutils.for_range(builder, count) as loop:
        point = builder.load(builder.gep(array, [loop.index]), align=1)
        builder.store(builder.or_(builder.load(signs), builder.or_(point, builder.sub(last, point))), signs)
    return builder.zext(builder.icmp_signed("<", builder.load(signs), kind(0)), _I64)


@_operation
def tile_outside(builder: Any, index_bits: int, indices: Any, size: Any) -> Any:
    """Returns 1 if one of the next LANES indices is outside [0, size). A negative one counts as huge."""
    kind = ir.VectorType(ir.IntType(index_bits), LANES)
    limit = builder.insert_element(kind(None), builder.trunc(size, kind.element), _I32(0))
    outside = builder.icmp_unsigned(
        ">=", _load(builder, kind, indices), _shuffle(builder, limit, limit, [0] * LANES)
    )
    return builder.zext(builder.bitcast(outside, ir.IntType(LANES)), _I64)


@_operation
def clear(builder: Any, address: Any, size: Any) -> None:
    cgutils.memset(builder, builder.inttoptr(address, cgutils.voidptr_t), size, 0)


@_operation
def move_column(
    builder: Any, bits: int, height: int, source: Any, step: Any, rows: Any, target: Any, target_step: Any
) -> None:
    sources = _row_addresses(builder, height, source, step, rows)
    column = [_load(builder, ir.IntType(bits), row) for row in sources]
    for value, address in zip(
        column, _row_addresses(builder, height, target, target_step, rows), strict=True
    ):
        _store(builder, value, address)


@_operation
def add_column(builder: Any, dtype: str, height: int, source: Any, step: Any, rows: Any, sums: Any) -> None:
    column = _load_each(builder, _STORED[dtype], _row_addresses(builder, height, source, step, rows))
    _add_to(builder, _upcast(builder, dtype, column), sums)


@_operation
def add_tile(
    builder: Any,
    dtype: str,
    index_bits: int,
    height: int,
    source: Any,
    step: Any,
    rows: Any,
    indices: Any,
    sums: Any,
) -> None:
    """Adds each column of a tile to the point of `sums` that its index names."""
    width = _BYTES[dtype]
    sum_width = max(4, width)
    side = PIECE_BYTES // sum_width
    addresses = _row_addresses(builder, height, source, step, rows)
    for first in range(0, LANES, 2 * side):
        starts = [builder.add(address, _I64(first * width)) for address in addresses]
        lines = [_load_pieces(builder, _STORED[dtype], side, width, start, 2 * side) for start in starts]
        targets = _indexed_points(
            builder, index_bits, indices, range(first, first + 2 * side), sums, _I64(height * sum_width)
        )
        for column, target in zip(_transpose(builder, lines, dtype), targets, strict=True):
            _add_to(builder, column, target)


@_operation
def rows_to_table(
    builder: Any, bits: int, height: int, source: Any, step: Any, rows: Any, table: Any
) -> None:
    """Writes the columns of a tile one after another."""
    sources = _row_addresses(builder, height, source, step, rows)
    _copy_transposed(builder, bits, sources, _next_points(builder, table, height * bits // 8))


@_operation
def table_to_rows(
    builder: Any, bits: int, height: int, table: Any, target: Any, step: Any, rows: Any
) -> None:
    """Reads consecutive columns, and writes them as a tile."""
    targets = _row_addresses(builder, height, target, step, rows)
    _copy_transposed(builder, bits, _next_points(builder, table, height * bits // 8), targets)


@_operation
def gather_tile(
    builder: Any,
    bits: int,
    index_bits: int,
    height: int,
    table: Any,
    indices: Any,
    target: Any,
    step: Any,
    rows: Any,
) -> None:
    """Writes a tile whose columns are the points of `table` that the indices name."""
    sources = _indexed_points(builder, index_bits, indices, range(LANES), table, _I64(height * bits // 8))
    _copy_transposed(builder, bits, sources, _row_addresses(builder, height, target, step, rows))


@_operation
def gather_row(
    builder: Any, bits: int, index_bits: int, source: Any, gap: Any, indices: Any, target: Any
) -> None:
    """Writes the LANES elements of `source` that the indices name."""
    addresses = _indexed_points(builder, index_bits, indices, range(LANES), source, gap)
    _store(builder, _load_each(builder, _MOVED[bits], addresses), target)


@_operation
def add_row(
    builder: Any, dtype: str, index_bits: int, source: Any, gap: Any, indices: Any, sums: Any
) -> None:
    """Adds each of LANES elements to the element of `sums` that its index names."""
    addresses = [builder.add(source, builder.mul(gap, _I64(n))) for n in range(LANES)]
    row = _upcast(builder, dtype, _load_each(builder, _STORED[dtype], addresses))
    sum_width = _I64(max(4, _BYTES[dtype]))
    for lane in range(LANES):
        (target,) = _indexed_points(builder, index_bits, indices, range(lane, lane + 1), sums, sum_width)
        _add_to(builder, builder.extract_element(row, _I32(lane)), target)
