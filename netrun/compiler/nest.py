"""Loop nests: the form between primitives and machine code.

A nest runs one scalar body at every position of its axes. The body is a list of terms, each
computed from earlier ones, and ends in stores.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Literal, NamedTuple

from netrun.compiler.affine import Affine, Axis, Index, Shape, axes, axes_in, colliding_axes
from netrun.compiler.primitives import Constant, DType, Iota, Map

TIME = -1
"""The number of the axis that counts the steps of a recurrence."""
PICKED = -2
"""The number of the axis that stands for a computed position. Further such axes count down."""
FEW_SLABS = 4


@dataclass(frozen=True, eq=False)
class Buffer:
    shape: Shape
    dtype: DType
    argument: int | None = None
    """Which of the caller's arrays it is (inputs, then outputs). None for scratch memory."""

    @cached_property
    def size(self) -> int:
        return math.prod(self.shape)


@dataclass(frozen=True)
class Access:
    """The element `index` of a buffer that is seen as having `shape`.

    Outside it, loads give 0 and stores do nothing.
    """

    buffer: Buffer
    shape: Shape
    index: Index
    _hash: int = field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        # The passes look accesses up far more often than they make them.
        object.__setattr__(self, "_hash", hash((self.buffer, self.index)))

    def __hash__(self) -> int:
        return self._hash

    @cached_property
    def kind(self) -> Access:
        """What it shares with the accesses that differ from it only by constant offsets."""
        return Access(self.buffer, self.shape, tuple([Affine(entry.terms) for entry in self.index]))

    @staticmethod
    def to(buffer: Buffer, index: Index) -> Access:
        return Access(buffer, buffer.shape, index)

    @staticmethod
    def whole(buffer: Buffer) -> Access:
        return Access.to(buffer, axes(*buffer.shape))

    def substitute(self, replacements: Mapping[Axis, Affine]) -> Access:
        index = tuple([entry.substitute(replacements) for entry in self.index])
        return Access(self.buffer, self.shape, index)


@dataclass(frozen=True)
class Inside:
    """Whether `entry` lies in `range(size)`."""

    entry: Affine
    size: int


@dataclass(frozen=True)
class Total:
    """A result over the reduced axes: `sum(a)`, `dot(a, b)`, `max(a)` or `argmax(a, position)`."""

    kind: Literal["sum", "dot", "max", "argmax"]


class Term(NamedTuple):
    what: Constant | Iota | Inside | Map | Total | Access
    """An Access is a load. Its arguments are the values of the axes PICKED, PICKED - 1, ..."""
    arguments: tuple[int, ...]
    dtype: DType


class Store(NamedTuple):
    access: Access
    term: int
    arguments: tuple[int, ...] = ()
    """As for a load."""


@dataclass(frozen=True, eq=False)
class Recurrence:
    """Neighbouring nests that run in turn, once for each position of `time`."""

    time: Axis
    reverse: bool

    @property
    def times(self) -> range:
        return range(self.time.extent)[:: -1 if self.reverse else 1]


@dataclass(frozen=True, eq=False)
class Region:
    """Neighbouring nests that run in turn on each chunk, which `time` counts, in any order."""

    time: Axis
    local: frozenset[Buffer]
    """The buffers that hold one chunk, and of which each thread has its own."""


@dataclass(frozen=True, eq=False)
class Nest:
    axes: tuple[Axis, ...]
    terms: tuple[Term, ...]
    stores: tuple[Store, ...]
    reduced: frozenset[Axis] = frozenset()
    accumulates: bool = False
    """Whether the stores add to their elements, which several positions may then share."""
    stage: Recurrence | Region | Literal["setup", "main"] = "main"
    """`setup` nests run only when a steady input has changed."""
    halts: bool = False
    """Whether the run ends here if the stored scalar is not 0."""
    is_tiled: bool = field(default=False, kw_only=True)
    """Whether it fills its buffers a tile at a time, with a store for each element of a tile."""
    lane: Axis | None = field(default=None, kw_only=True)
    """The axis that runs along the vectors, once a back end has chosen one."""

    @cached_property
    def loads(self) -> list[Access]:
        return [term.what for term in self.terms if isinstance(term.what, Access)]

    @cached_property
    def accesses(self) -> list[Access]:
        return [*self.loads, *(store.access for store in self.stores)]

    @cached_property
    def writes(self) -> set[Buffer]:
        return {store.access.buffer for store in self.stores}

    @cached_property
    def reads(self) -> set[Buffer]:
        return {load.buffer for load in self.loads} | (self.writes if self.accumulates else set())

    @cached_property
    def buffers(self) -> set[Buffer]:
        return self.reads | self.writes

    @cached_property
    def totals(self) -> list[str]:
        return [term.what.kind for term in self.terms if isinstance(term.what, Total)]

    @cached_property
    def factors(self) -> list[Access]:
        """The two operands, if the nest is a contraction."""
        products = (term for term in self.terms if term.what == Total("dot"))
        operands = (self.terms[n].what for term in products for n in term.arguments)
        return [operand for operand in operands if isinstance(operand, Access)]

    @cached_property
    def slab_depths(self) -> dict[Buffer, int]:
        """For a buffer whose slabs many accesses go through side by side: its leading dimensions.

        These are the dimensions of a tile, in the buffers of Winograd's method.
        """
        depths = {}
        accesses = self.accesses if len(self.accesses) > FEW_SLABS else []
        for kind, count in Counter(access.kind for access in accesses).items():
            if count > FEW_SLABS and kind.shape == kind.buffer.shape:
                indexes = (access.index for access in self.accesses if access.kind == kind)
                entries = enumerate(zip(*indexes, strict=True))
                depth = max((n + 1 for n, own in entries if len(set(own)) > 1), default=0)
                if depth and not axes_in(kind.index[:depth]):
                    depths[kind.buffer] = depth
        return depths

    @cached_property
    def serial(self) -> frozenset[Axis]:
        """The axes, other than reduced ones, whose positions may store to the same element."""
        index = self.stores[0].access.index
        distinct = set(axes_in(index)) - colliding_axes(index)
        if self.accumulates:
            # Where the stores lie side by side, one position's may overlap the next one's.
            for entries in zip(*(store.access.index for store in self.stores), strict=True):
                distinct.difference_update(axes_in(entries) if len(set(entries)) > 1 else ())
        return frozenset(self.axes) - self.reduced - distinct

    def conflicts_with(self, other: Nest) -> bool:
        """Whether one of the two writes what the other touches."""
        return not (self.writes.isdisjoint(other.buffers) and other.writes.isdisjoint(self.reads))

    def varies(self, term: int, axis: Axis | None) -> bool:
        """Whether a term may change along `axis`."""
        what, arguments, _ = self.terms[term]
        return any(entry.coefficient(axis) for entry in entries_of(what)) or any(
            self.varies(argument, axis) for argument in set(arguments)
        )

    def map_accesses(self, change: Callable[[Access], Access], stores: bool = True) -> Nest:
        terms = [Term(change(t.what), *t[1:]) if type(t.what) is Access else t for t in self.terms]
        changed = [Store(change(s.access), *s[1:]) if stores else s for s in self.stores]
        # An unchanged nest keeps what it has worked out about itself.
        is_same = (tuple(terms), tuple(changed)) == (self.terms, self.stores)
        return self if is_same else replace(self, terms=tuple(terms), stores=tuple(changed))

    def substitute(self, replacements: Mapping[Axis, Affine]) -> Nest:
        """Replace axes by sums of others, which take their place among the reduced axes."""

        def changed(term: Term) -> Term:
            match term.what:
                case Iota(entry):
                    return term._replace(what=Iota(entry.substitute(replacements)))
                case Inside(entry, size):
                    return term._replace(what=Inside(entry.substitute(replacements), size))
            return term

        def renamed(old: Iterable[Axis]) -> list[Axis]:
            new = axes_in(Affine.of(axis).substitute(replacements) for axis in old)
            return [axis for axis in new if axis.number >= 0]

        moved = self.map_accesses(lambda access: access.substitute(replacements))
        return replace(
            moved,
            axes=tuple(renamed(self.axes)),
            terms=tuple(map(changed, moved.terms)),
            reduced=frozenset(renamed(self.reduced)),
        )

    def keeping(self, stores: Iterable[Store]) -> Nest:
        """Return the nest with only these stores, and only the terms that they need."""
        body = Body()
        kept = tuple(body.copy_store(self, store) for store in stores)
        return replace(self, terms=tuple(body.terms), stores=kept)


class Body:
    """Collects terms. A term that is added twice is computed once."""

    def __init__(self) -> None:
        self.terms: dict[Term, int] = {}
        self.known: dict[Access, int] = {}
        """Loads whose value is already a term."""
        self._copied: dict[tuple[Nest, int], int] = {}

    def add(self, term: Term) -> int:
        if isinstance(term.what, Access) and term.what in self.known:
            return self.known[term.what]
        return self.terms.setdefault(term, len(self.terms))

    def copy(self, nest: Nest, number: int) -> int:
        if (nest, number) not in self._copied:
            what, arguments, dtype = nest.terms[number]
            copied = tuple(self.copy(nest, argument) for argument in arguments)
            self._copied[nest, number] = self.add(Term(what, copied, dtype))
        return self._copied[nest, number]

    def copy_store(self, nest: Nest, store: Store) -> Store:
        arguments = tuple(self.copy(nest, argument) for argument in store.arguments)
        return Store(store.access, self.copy(nest, store.term), arguments)


def entries_of(what: object) -> Index:
    """Return the index expressions that a term uses."""
    if isinstance(what, Access):
        return what.index
    return (what.entry,) if isinstance(what, Iota | Inside) else ()


def copy_nest(source: Access, target: Access) -> Nest:
    domain = tuple(axis for axis in axes_in(target.index) if axis.number >= 0)
    return Nest(domain, (Term(source, (), source.buffer.dtype),), (Store(target, 0),))


def is_zeroing(nest: Nest) -> bool:
    return [term.what for term in nest.terms] == [Constant(0)]


def zero_nest(target: Access) -> Nest:
    zero = Term(Constant(0), (), target.buffer.dtype)
    return Nest(tuple(axes_in(target.index)), (zero,), (Store(target, 0),))
