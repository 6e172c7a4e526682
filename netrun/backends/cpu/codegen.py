"""The one generator: a kernel and its schedule become an LLVM function that runs one task."""

from __future__ import annotations

import itertools
import math
from collections.abc import Collection, Iterator, Mapping, Sequence

from netrun.backends.cpu.addressing import GLOBALS, Memory, Point, Span
from netrun.backends.cpu.assembler import Assembler, Vector
from netrun.backends.cpu.fetching import Fetcher
from netrun.backends.cpu.kernel import Address, Kernel
from netrun.backends.cpu.lanes import CLASHING_STRIDE
from netrun.backends.cpu.layout import LINE_FLOATS
from netrun.backends.cpu.schedule import Loop, Schedule
from netrun.backends.cpu.vector_math import apply, is_nan, less, multiply_add
from netrun.compiler.affine import Axis
from netrun.compiler.nest import PICKED, Inside, Total
from netrun.compiler.primitives import Constant, DType, Iota, Map

SHORT_BODY = 24
"""Operations. In a longer body the guards matter little, and a second copy is slow to compile."""

Spans = Mapping[Axis, Span]
Terms = dict[int, Vector]
"""The values of a kernel's operations at one point."""


def generate(name: str, kernel: Kernel, schedule: Schedule, lanes: int) -> str:
    """Return a module that defines `void name(ptr buffers, i64 task, i64 time, i64 thread)`."""
    asm = Assembler(lanes)
    _Generator(asm, kernel, schedule).run()
    return GLOBALS + "\n" + asm.function(name, "ptr %buffers, i64 %task, i64 %time, i64 %thread")


class _Generator:
    def __init__(self, asm: Assembler, kernel: Kernel, schedule: Schedule) -> None:
        self.asm, self.kernel, self.schedule = asm, kernel, schedule
        self.memory = Memory(asm, kernel)
        self.fetcher = Fetcher(asm, kernel) if kernel.runs_errands else None

    def run(self) -> None:
        schedule = self.schedule
        whole = {axis: Span("0", extent, 0) for axis, extent in schedule.extents.items()}
        for task in self._task(schedule.tasks, whole, schedule.task_count):
            for tile in self._loops(schedule.outer, task):
                for _ in self._inside_and_at_the_edge(tile):
                    self._tile(tile)

    def _inside_and_at_the_edge(self, spans: Spans) -> Iterator[None]:
        """Yield twice if the body is short: first for the tiles that need none of its guards."""
        asm, memory = self.asm, self.memory
        guards = [guard for guard in self.kernel.guards if _is_by_tile(guard, self.kernel.lane)]
        if not guards or len(self.kernel.operations) > SHORT_BODY:
            yield
            return
        is_inside = memory.hold_throughout(guards, spans)
        with asm.only_if(is_inside), memory.assuming(guards):
            yield
        with asm.only_if(asm.pure(f"xor i1 {is_inside}, true")):
            yield

    def _task(self, loops: Sequence[Loop], spans: Spans, count: int) -> Iterator[Spans]:
        """Yield the spans of this task, once inside the branch for each shape that a task has."""
        if not loops:
            yield spans
            return
        asm, (axis, step) = self.asm, loops[0]
        whole, rest = divmod(spans[axis].length, step)
        iterations = whole + bool(rest)
        count //= iterations
        number = asm.pure(f"urem i64 {asm.pure(f'udiv i64 %task, {count}')}, {iterations}")
        full = {**spans, axis: Span(asm.scale(number, step), step, step)}
        if not rest:
            yield from self._task(loops[1:], full, count)
            return
        with asm.only_if(asm.pure(f"icmp ult i64 {number}, {whole}")):
            yield from self._task(loops[1:], full, count)
        with asm.only_if(asm.pure(f"icmp eq i64 {number}, {whole}")):
            last = {**spans, axis: Span(str(whole * step), rest, step)}
            yield from self._task(loops[1:], last, count)

    def _loops(self, loops: Sequence[Loop], spans: Spans) -> Iterator[Spans]:
        """Yield the spans inside the loops: once for their whole steps, and for each remainder."""
        if not loops:
            yield spans
            return
        axis, step = loops[0]
        start, length, multiple = spans[axis]
        whole, rest = divmod(length, step)
        multiple = math.gcd(multiple, step)
        if whole == 1:
            yield from self._loops(loops[1:], {**spans, axis: Span(start, step, multiple)})
        elif whole:
            with self.asm.loop(start, whole, step) as position:
                yield from self._loops(loops[1:], {**spans, axis: Span(position, step, multiple)})
        if rest:
            last = Span(self.asm.add(start, whole * step), rest, multiple)
            yield from self._loops(loops[1:], {**spans, axis: last})

    def _offsets(self, spans: Spans, along: Sequence[Axis]) -> list[dict[Axis, int]]:
        """Return a tile's points. The shorter side runs fastest: its loads stay in registers."""
        steps = {axis: self.asm.lanes if axis == self.kernel.lane else 1 for axis in along}
        ranges = {axis: range(0, spans[axis].length, steps[axis]) for axis in along}
        unrolled = sorted((a for a in along if spans[a].length > 1), key=lambda a: -len(ranges[a]))
        combinations = itertools.product(*(ranges[axis] for axis in unrolled))
        return [dict(zip(unrolled, offsets, strict=True)) for offsets in combinations]

    def _tile(self, spans: Spans) -> None:
        kernel = self.kernel
        results = self._offsets(spans, [axis for axis in kernel.axes if axis not in kernel.reduced])
        for address in self.schedule.distant:
            if address not in kernel.factors:
                # The epilogue's operands have the whole reduction in which to arrive.
                for offsets in results:
                    self.memory.prefetch(address, Point(spans, offsets))
        known: list[Terms] = self._reduce(spans, results)
        for offsets, terms in zip(results, known, strict=True):
            self._store(Point(spans, offsets), terms)

    def _store(self, point: Point, terms: Terms) -> None:
        kernel = self.kernel
        if kernel.works_in_place:
            # Nothing may be stored while there is still something to load.
            for _, term in kernel.stores:
                self._value(term, point, terms)
        for address, term in kernel.stores:
            # The body's own order keeps fewer values alive than following the operands would.
            for earlier in () if kernel.totals else range(len(terms), term):
                self._value(earlier, point, terms)
            value, picked = self._value(term, point, terms), self._picked(address, point, terms)
            if kernel.accumulates:
                value = apply("add", self.memory.load(address, point, value.dtype, picked), value)
            self.memory.store(address, point, value, picked)

    def _reduce(self, spans: Spans, results: list[dict[Axis, int]]) -> list[Terms]:
        """Run the reduction loops, and return the totals for each point of the tile."""
        asm, kernel = self.asm, self.kernel
        starts = {number: self._identity(number) for number in kernel.totals}
        slots = [
            {n: [self._variable(x) for x in start] for n, start in starts.items()} for _ in results
        ]

        def read(variables: list[Vector]) -> list[Vector]:
            return [
                Vector(asm, asm.fresh(f"load {v.type}, ptr {v.name}"), v.dtype) for v in variables
            ]

        for inner in self._reduction_loops(spans) if starts else ():
            self._prefetch_next_tile(inner, results[0])
            for offsets, variables in zip(results, slots, strict=True):
                running = {number: read(variables[number]) for number in starts}
                for taps in self._offsets(inner, kernel.reduced):
                    point, terms = Point(inner, offsets | taps), Terms()
                    running = {n: self._include(n, old, point, terms) for n, old in running.items()}
                for number, values in running.items():
                    for variable, value in zip(variables[number], values, strict=True):
                        asm.do(f"store {value}, ptr {variable.name}")

        known: list[Terms] = [{} for _ in results]
        for number in starts:
            totals = [self._result(number, read(variables[number])) for variables in slots]
            if kernel.lane in kernel.reduced:
                op = "maximum" if kernel.operations[number].what == Total("max") else "add"
                totals = _across_lanes(op, totals)
            for terms, total in zip(known, totals, strict=True):
                terms[number] = total
        return known

    def _reduction_loops(self, spans: Spans) -> Iterator[Spans]:
        loops = self.schedule.reduction
        for outer in self._loops(loops[:-1], spans):
            if self.fetcher:
                self.fetcher.move_on()
            for inner in self._loops(loops[-1:], outer):
                if self.fetcher:
                    self.fetcher.fetch()
                yield inner

    def _prefetch_next_tile(self, spans: Spans, unrolled: Collection[Axis]) -> None:
        """Ask for one line of a scalar factor, whose jumps the processor does not foresee."""
        kernel, asm = self.kernel, self.asm
        for address in kernel.factors:
            location = address.location
            rows = [axis for axis in unrolled if location.mentions(axis)]
            if (
                address not in self.schedule.distant
                or location.mentions(kernel.lane)
                or len(rows) != 1
            ):
                continue
            (axis,) = rows
            start, length, _ = spans[axis]
            sums = [loop.axis for loop in self.schedule.reduction[-1:]]
            behind = {}
            if location.is_contiguous(axis):
                ahead = str(2 * length - 1)
            elif sums and location.is_contiguous(sums[0]):
                # A line lasts for 16 steps of the sum, so each step can ask for another row's.
                turn = asm.pure(f"and i64 {spans[sums[0]].start}, {7 if length <= 8 else 15}")
                ahead = asm.add(turn, length)
                # Rows that lie whole pages apart share a cache set with the lines now in use.
                if location.linear.coefficient(axis) % CLASHING_STRIDE == 0:
                    behind = {sums[0]: -LINE_FLOATS}
            else:
                continue
            self.memory.prefetch(
                address, Point({**spans, axis: Span(asm.add(start, ahead), 1, 1)}, behind)
            )

    def _variable(self, start: Vector) -> Vector:
        address = self.asm.variable(start.type)
        self.asm.do(f"store {start}, ptr {address}")
        return Vector(self.asm, address, start.dtype)

    def _identity(self, number: int) -> list[Vector]:
        """Return the accumulators of a total before its first term."""
        what, arguments, dtype = self.kernel.operations[number]
        searched = self.kernel.operations[arguments[0]].dtype
        if what in (Total("sum"), Total("dot")):
            return [self.asm.constant(0, dtype)]
        lowest = self.asm.constant(-math.inf if searched is DType.FLOAT else -(2**31), searched)
        # Beside the best so far, its position, or else any NaN that has been seen.
        return [lowest, self.asm.constant(0, dtype)]

    def _include(self, number: int, old: list[Vector], point: Point, terms: Terms) -> list[Vector]:
        what, arguments, _ = self.kernel.operations[number]
        values = [self._value(argument, point, terms) for argument in arguments]
        if what == Total("dot"):
            new = [multiply_add(*values, *old)]
        elif what == Total("sum"):
            new = [apply("add", *old, *values)]
        else:
            # NaN is noted on the side, which keeps it off the chain from one term to the next.
            (best, other), x = old, values[0]
            wins = less(best, x)
            noted = (wins, values[1]) if what == Total("argmax") else (is_nan(x), x)
            new = [apply("where", wins, x, best), apply("where", *noted, other)]
        live = self.memory.first_lanes(self.memory.live_lanes(point))
        if live is None or self.kernel.lane not in self.kernel.reduced:
            return new
        return [apply("where", live, a, b) for a, b in zip(new, old, strict=True)]

    def _result(self, number: int, accumulators: list[Vector]) -> Vector:
        if self.kernel.operations[number].what != Total("max"):
            return accumulators[-1]
        best, seen = accumulators
        return apply("where", is_nan(seen), seen, best)

    def _value(self, number: int, point: Point, terms: Terms) -> Vector:
        if number not in terms:
            what, arguments, dtype = self.kernel.operations[number]
            match what:
                case Constant():
                    terms[number] = self.asm.constant(what.number, dtype)
                case Iota(entry):
                    terms[number] = self.memory.iota(entry, point)
                case Inside():
                    terms[number] = self.memory.inside(what, point)
                case Address():
                    picked = self._picked(what, point, terms)
                    terms[number] = self.memory.load(what, point, dtype, picked)
                case Map(op):
                    operands = [self._value(argument, point, terms) for argument in arguments]
                    terms[number] = apply(op, *operands, dtype=dtype)
        return terms[number]

    def _picked(self, address: Address, point: Point, terms: Terms) -> Vector | None:
        return None if address.picked is None else self._value(address.picked, point, terms)


def _is_by_tile(guard: Inside, lane: Axis | None) -> bool:
    return all(axis != lane and axis.number != PICKED for axis in guard.entry.axes)


def _across_lanes(op: str, vectors: list[Vector]) -> list[Vector]:
    """Combine the lanes of each vector. Folding them in pairs takes one step for each vector."""
    lanes = vectors[0].asm.lanes
    even, odd = range(0, 2 * lanes, 2), range(1, 2 * lanes, 2)
    folded = vectors
    for _ in range(lanes.bit_length() - 1):
        pairs = zip(folded[::2], [*folded[1::2], folded[-1]], strict=False)
        folded = [apply(op, a.shuffle(b, even), a.shuffle(b, odd)) for a, b in pairs]
    return [folded[n // lanes].spread(n % lanes) for n in range(len(vectors))]
