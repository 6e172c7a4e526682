"""For nets that keep changing shape: compiles a pass only once that has become worth its time.

A face detector's pyramid has new shapes for every photo, and each takes a hundred times longer to
compile than to run on NumPy. The choice rests on counts alone, and never on the clock or the cache,
so that the same script always gives the same bits. Until then, only the tiles of large convolutions
are compiled, which serve every shape.
"""

from __future__ import annotations

import contextlib
import functools
import threading
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from netrun.backends.array import Array, ArrayBackend
from netrun.backends.base import Backend, Executable, Run
from netrun.backends.tiles import CompiledTile, Tile
from netrun.compiler.affine import axes_in, positions
from netrun.compiler.graph import Function, walk
from netrun.compiler.inlining import view_index
from netrun.compiler.primitives import Contract, Max, Scan, Sum
from netrun.compiler.value import Value

# In the time that NumPy takes for one element.
KERNEL_COST, CALL_COST, PRODUCT_COST = 150e6, 10e3, 1 / 50
TILE_COST, LEAST_TILED_COST, THREADED_COST = 250e6, 3e6, 40e6
"""Of compiling a tile, and of the least product that gains from a tile and from BLAS's threads."""
MOST_TILES = 64
MOST_IN_A_ROW = 2
"""A shape that is used more often than this without a change has come to stay."""

_limiting = threading.Lock()


class ReluctantBackend:
    device = None

    def __init__(self, compiler: Backend) -> None:
        self._compiler, self._plain = compiler, _TilingBackend(compiler)

    def compile(self, function: Function) -> Executable:
        return _ReluctantExecutable(function, self._compiler, self._plain)


class _TilingBackend(ArrayBackend):
    """Compiles a tile of a convolution, once NumPy has spent on it what that costs."""

    def __init__(self, compiler: Backend) -> None:
        super().__init__()
        self._compiler = compiler
        self._spent: defaultdict[Tile, float] = defaultdict(float)
        self._tiles: dict[Tile, CompiledTile] = {}

    def _compute(self, value: Value, *operands: Array) -> Array:
        if isinstance(value.primitive, Contract):
            cost = _product_cost(value.primitive)
            if cost > LEAST_TILED_COST and (tile := self._tile_for(value, cost)):
                return tile(operands[0], operands[1], value.shape)
            if self._tiles and cost < THREADED_COST:
                with _one_blas_thread():
                    return super()._compute(value, *operands)
        return super()._compute(value, *operands)

    def _tile_for(self, value: Value, cost: float) -> CompiledTile | None:
        if (tile := Tile.of(value)) is None:
            return None
        if tile not in self._tiles and len(self._tiles) < MOST_TILES:
            self._spent[tile] += cost
            if self._spent[tile] > TILE_COST:
                self._tiles[tile] = CompiledTile(tile, self._compiler)
        return self._tiles.get(tile)


@contextlib.contextmanager
def _one_blas_thread() -> Iterator[None]:
    """BLAS's other threads would go on spinning, on the cores that the next tile needs."""
    with contextlib.ExitStack() as stack:
        # The limit holds for the whole process, so only one caller at a time may set and lift it.
        if _limiting.acquire(blocking=False):
            stack.callback(_limiting.release)
            stack.enter_context(_thread_pools().limit(limits=1, user_api="blas"))
        yield


@functools.cache
def _thread_pools() -> Any:
    import threadpoolctl

    return threadpoolctl.ThreadpoolController()


class _ReluctantExecutable:
    def __init__(self, function: Function, compiler: Backend, plain: Backend) -> None:
        self._function, self._compiler, self._plain = function, compiler, plain
        values = walk(function.outputs)
        kernels = 1 + sum(isinstance(x.primitive, Contract | Max | Sum) for x in values)
        self._runs_left = int(kernels * KERNEL_COST / sum(map(_cost, values), CALL_COST))

    @functools.cached_property
    def _compiled(self) -> Executable:
        return self._compiler.compile(self._function)

    def bind(self, inputs: Sequence[np.ndarray], outputs: Sequence[np.ndarray]) -> Run:
        plain = self._plain.compile(self._function).bind(inputs, outputs)
        compiled = functools.cache(lambda: self._compiled.bind(inputs, outputs))
        in_a_row = 0

        def run(refresh: bool = True) -> bool:
            nonlocal in_a_row
            in_a_row += 1
            self._runs_left = -1 if in_a_row > MOST_IN_A_ROW else self._runs_left - 1
            return compiled()(refresh) if self._runs_left < 0 else plain(refresh)

        return run


@functools.lru_cache(256)
def _product_cost(product: Contract) -> float:
    unfolded = sum(positions(axes_in(index)) for index in product.indexes)
    return unfolded + positions(axes_in(*product.indexes)) * PRODUCT_COST


def _cost(value: Value) -> float:
    match value.primitive:
        case Contract() as product:
            return CALL_COST + _product_cost(product)
        case Scan():
            return 20 * CALL_COST * value.shape[0]
    is_free = view_index(value) is not None or not value.operands
    return CALL_COST + (0 if is_free else max(x.size for x in (value, *value.operands)))
