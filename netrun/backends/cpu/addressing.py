"""Emits a kernel's loads and stores: contiguous, broadcast, transposed or gathered."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import NamedTuple

from netrun.backends.cpu.assembler import SCALAR_TYPES, Assembler, Vector, is_number
from netrun.backends.cpu.kernel import Address, Kernel
from netrun.backends.cpu.vector_math import apply
from netrun.compiler.affine import Affine, Axis
from netrun.compiler.nest import PICKED, TIME, Inside
from netrun.compiler.primitives import DType

INT, BOOL = DType.INT, DType.BOOL

ZEROS = "@zeros"
GLOBALS = f"{ZEROS} = private constant [16 x float] zeroinitializer, align 64"
"""What a guarded load reads in place of memory outside its buffer."""


class Span(NamedTuple):
    """The part of an axis that the enclosing loops have left."""

    start: str
    length: int
    multiple: int
    """`start` is known to be a multiple of this."""


class Point(NamedTuple):
    """One vector of a tile: an offset into each axis's span."""

    spans: Mapping[Axis, Span]
    offsets: Mapping[Axis, int]

    def moved(self, axis: Axis, offset: int) -> Point:
        return Point(self.spans, {**self.offsets, axis: offset})

    def remaining(self, axis: Axis) -> int:
        return self.spans[axis].length - self.offsets.get(axis, 0)


class Memory:
    def __init__(self, asm: Assembler, kernel: Kernel) -> None:
        self.asm, self.kernel, self.lane = asm, kernel, kernel.lane
        self._written = {address.argument for address, _ in kernel.stores}
        self._assumed: Collection[Inside] = ()
        self._bases = {
            number: asm.fresh(f"load ptr, ptr {asm.offset('%buffers', 2 * number)}")
            for number in sorted({address.argument for address in kernel.addresses})
        }

    @contextmanager
    def assuming(self, guards: Collection[Inside]) -> Iterator[None]:
        self._assumed = guards
        yield
        self._assumed = ()

    def hold_throughout(self, guards: Sequence[Inside], spans: Mapping[Axis, Span]) -> str:
        """Return whether the guards hold at every point of a tile."""
        corners = []
        for entry, size in ((guard.entry, guard.size) for guard in guards):
            reaches = [scale * (spans[a].length - 1) for a, scale in entry.terms if a in spans]
            lowest = entry + sum(reach for reach in reaches if reach < 0)
            corners.append(Inside(lowest, max(size - sum(map(abs, reaches)), 0)))
        return self._holds(corners, Point(spans, {}))

    def live_lanes(self, point: Point) -> int:
        return min(self.asm.lanes, point.remaining(self.lane)) if self.lane else self.asm.lanes

    def first_lanes(self, count: int) -> Vector | None:
        """Return the mask of the first `count` lanes, or None if that is all of them."""
        lanes = self.asm.lanes
        return (
            self.asm.constants([n < count for n in range(lanes)], BOOL) if count < lanes else None
        )

    def iota(self, entry: Affine, point: Point, picked: Vector | None = None) -> Vector:
        asm = self.asm
        moving, fixed = self._split(entry, point)
        steps = [fixed + entry.coefficient(self.lane) * n for n in range(asm.lanes)]
        total = asm.constants(steps, INT)
        if moving != "0":
            total = apply("add", asm.splat(asm.pure(f"trunc i64 {moving} to i32"), INT), total)
        for axis, scale in entry.terms:
            if axis.number == PICKED and picked is not None:
                total = apply("add", total, apply("multiply", picked, scale))
        return total

    def inside(self, guard: Inside, point: Point) -> Vector:
        if guard.entry.coefficient(self.lane):
            places = self.iota(guard.entry, point)
            return places.derive(f"icmp ult {places}, splat (i32 {guard.size})", BOOL)
        return self.asm.splat(self._holds([guard], point), BOOL)

    def load(self, address: Address, point: Point, dtype: DType, picked: Vector | None) -> Vector:
        if dtype is BOOL:
            return apply("less", 0, self.load(address, point, INT, picked), dtype=BOOL)
        asm, location = self.asm, address.location
        by_lane = [guard for guard in address.guards if guard.entry.coefficient(self.lane)]
        uniform = [guard for guard in address.guards if guard not in by_lane]
        invariant = not location.mentions(self.lane) and not by_lane
        if address.picked_by_lane or not (invariant or location.is_contiguous(self.lane)):
            across = self._contiguous_in_tile(address, point)
            if across is not None and not address.guards and picked is None:
                return self._load_transposed(address, point, dtype, across)
            live = self._mask(point, address.guards) or asm.constant(True, BOOL)
            pointers = f"{asm.vector_type('ptr')} {self._pointers(address, point, picked)}"
            call = f"@llvm.masked.gather({pointers}, i32 4, {live}, {asm.constant(0, dtype)})"
            return Vector(asm, self._read(address, f"call {asm.vector_type(dtype)} {call}"), dtype)

        pointer = self._pointer(address, point, picked)
        if uniform and not by_lane:
            pointer = asm.pure(
                f"select i1 {self._holds(uniform, point)}, ptr {pointer}, ptr {ZEROS}"
            )
        if invariant:
            scalar = self._read(address, f"load {SCALAR_TYPES[dtype]}, ptr {pointer}, align 4")
            return asm.splat(scalar, dtype)
        mask = self._mask(point, address.guards if by_lane else (), tail=not address.padded)
        return self._load_vector(address, pointer, dtype, mask)

    def store(self, address: Address, point: Point, value: Vector, picked: Vector | None) -> None:
        asm, location = self.asm, address.location
        if value.dtype is BOOL:
            value = apply("to_int", value, dtype=INT)
        by_lane = [guard for guard in address.guards if guard.entry.coefficient(self.lane)]
        is_scalar = not location.mentions(self.lane)
        if address.picked_by_lane or not (is_scalar or location.is_contiguous(self.lane)):
            live = self._mask(point, address.guards) or asm.constant(True, BOOL)
            pointers = f"{asm.vector_type('ptr')} {self._pointers(address, point, picked)}"
            asm.do(f"call void @llvm.masked.scatter({value}, {pointers}, i32 4, {live})")
            return
        pointer = self._pointer(address, point, picked)
        if address.guards and not by_lane:
            holds = self._holds(address.guards, point)
            pointer = asm.pure(f"select i1 {holds}, ptr {pointer}, ptr {self._waste}")
        if is_scalar:
            asm.do(f"store {SCALAR_TYPES[value.dtype]} {value.first()}, ptr {pointer}, align 4")
            return
        mask = self._mask(point, address.guards if by_lane else (), tail=not address.padded)
        if mask is None:
            asm.do(f"store {value}, ptr {pointer}, align 4")
        else:
            asm.do(f"call void @llvm.masked.store({value}, ptr {pointer}, i32 4, {mask})")

    @cached_property
    def _waste(self) -> str:
        """Where a guarded store goes in place of memory outside its buffer."""
        return self.asm.variable(self.asm.vector_type(INT))

    def prefetch(self, address: Address, point: Point) -> None:
        if address.picked is None:
            self.asm.prefetch(self._pointer(address, point, None))

    def _read(self, address: Address, instruction: str) -> str:
        if address.argument in self._written:
            return self.asm.fresh(instruction)
        # This lets LLVM move the load out of loops in spite of the stores in them.
        return self.asm.pure(instruction + ", !invariant.load !{}" * instruction.startswith("load"))

    def _load_vector(
        self, address: Address, pointer: str, dtype: DType, mask: Vector | None
    ) -> Vector:
        zeros = self.asm.constant(0, dtype)
        if mask is None:
            instruction = f"load {zeros.type}, ptr {pointer}, align 4"
        else:
            instruction = (
                f"call {zeros.type} @llvm.masked.load(ptr {pointer}, i32 4, {mask}, {zeros})"
            )
        return Vector(self.asm, self._read(address, instruction), dtype)

    def _contiguous_in_tile(self, address: Address, point: Point) -> Axis | None:
        """Return an unrolled axis along which the tile's elements are neighbours in memory."""
        for axis in filter(address.location.is_contiguous, point.offsets):
            in_one_block = point.spans[axis].multiple % self.asm.lanes == 0
            if in_one_block or not address.location.cut.coefficient(axis):
                return axis
        return None

    def _load_transposed(
        self, address: Address, point: Point, dtype: DType, across: Axis
    ) -> Vector:
        """Load a square along `across` and transpose it. The tile's other points reuse the work."""
        assert self.lane is not None
        lanes = self.asm.lanes
        block, column = divmod(point.offsets[across], lanes)
        corner = point.moved(across, block * lanes)
        mask = self.first_lanes(corner.remaining(across))
        rows = [self.asm.constant(0, dtype)] * lanes
        for n in range(self.live_lanes(point)):
            row = corner.moved(self.lane, point.offsets.get(self.lane, 0) + n)
            rows[n] = self._load_vector(address, self._pointer(address, row, None), dtype, mask)
        return _transposed_row(rows, column)

    def _mask(self, point: Point, guards: Sequence[Inside], tail: bool = True) -> Vector | None:
        mask = self.first_lanes(self.live_lanes(point)) if tail else None
        for guard in guards:
            inside = self.inside(guard, point)
            mask = inside if mask is None else apply("and", mask, inside)
        return mask

    def _holds(self, guards: Sequence[Inside], point: Point) -> str:
        holds = "true"
        for guard in (guard for guard in guards if guard not in self._assumed):
            place = self.asm.add(*self._split(guard.entry, point))
            inside = self.asm.pure(f"icmp ult i64 {place}, {guard.size}")
            holds = inside if holds == "true" else self.asm.pure(f"and i1 {holds}, {inside}")
        return holds

    def _split(self, entry: Affine, point: Point, picked: Vector | None = None) -> tuple[str, int]:
        """Return the part of `entry` that the whole tile shares, and this point's constant part."""
        asm, moving, fixed = self.asm, "0", entry.offset
        # The reduced axes come last, so that the sum of the others stays outside their loops.
        for axis, scale in sorted(entry.terms, key=lambda term: term[0] in self.kernel.reduced):
            if axis.number == TIME:
                start = "%task" if self.kernel.is_chunk else "%time"
            elif axis.number == PICKED:
                start = "0" if picked is None else asm.pure(f"sext i32 {picked.first()} to i64")
            else:
                start = point.spans[axis].start
                fixed += scale * point.offsets.get(axis, 0)
            if is_number(start):
                fixed += scale * int(start)
            else:
                moving = asm.add(moving, asm.scale(start, scale))
        return moving, fixed

    def _pointer(self, address: Address, point: Point, picked: Vector | None) -> str:
        asm, lanes = self.asm, self.asm.lanes
        linear, cut, block_stride = address.location
        moving, fixed = self._split(linear, point, picked)
        pointer = self._bases[address.argument]
        shared, own = self._split(cut, point, picked)
        # If the tile cannot straddle a block's end, its points differ by constants.
        multiples = [
            scale * point.spans[a].multiple if a.number >= 0 else 1 for a, scale in cut.terms
        ]
        period = math.gcd(lanes, *multiples)
        if period == lanes or shared == "0":
            fixed += own // lanes * block_stride + own % lanes
        else:
            shared, fixed = asm.add(shared, own - own % period), fixed + own % period
        if shared != "0":
            block = asm.pure(f"ashr i64 {shared}, {lanes.bit_length() - 1}")
            pointer = asm.offset(pointer, asm.scale(block, block_stride))
            if period != lanes:
                pointer = asm.offset(pointer, asm.pure(f"and i64 {shared}, {lanes - 1}"))
        return asm.offset(asm.offset(pointer, moving), fixed)

    def _pointers(self, address: Address, point: Point, picked: Vector | None) -> str:
        asm, lanes = self.asm, self.asm.lanes
        linear, cut, block_stride = address.location
        places = self.iota(cut, point, picked)
        blocks = apply("shift_right", places, lanes.bit_length() - 1)
        offsets = apply(
            "add", apply("multiply", blocks, block_stride), apply("and", places, lanes - 1)
        )
        offsets = apply("add", offsets, self.iota(linear, point, picked))
        return asm.pure(f"getelementptr float, ptr {self._bases[address.argument]}, {offsets}")


def _transposed_row(rows: list[Vector], column: int) -> Vector:
    """Return a column of a square. Each round interleaves the rows' halves that hold it."""
    lanes = len(rows)
    half = lanes // 2
    while len(rows) > 1:
        start = half if column >= len(rows) // 2 else 0
        picks = [start + n // 2 + n % 2 * lanes for n in range(lanes)]
        count = len(rows) // 2
        rows = [rows[n].shuffle(rows[n + count], picks) for n in range(count)]
        column %= count
    return rows[0]
