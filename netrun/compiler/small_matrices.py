"""Multiplies by a small constant matrix in straight-line code, with as few operations as it can."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import cache

from netrun.compiler.nest import Body, Term
from netrun.compiler.primitives import Constant, DType, Map, Matrix

Sum = Mapping[int, float]
"""A linear combination: term -> its coefficient."""


def multiply(body: Body, matrix: Matrix, vector: Sequence[int]) -> list[int]:
    """Add terms for `matrix @ vector`, and return them.

    Rows, or columns, that differ only in their signs share their work through a sum and a
    difference. Winograd's points come in pairs ±p, so that halves the work.
    """
    columns = tuple(zip(*matrix, strict=True))
    rows = [dict[int, float]() for _ in matrix]
    for group in _pairs_up_to_sign(columns):
        for row, coefficients in zip(rows, matrix, strict=True):
            if lead := coefficients[group[0]]:
                # The entries of a broadcast are all one term.
                parts: defaultdict[int, float] = defaultdict(float)
                for n in group:
                    parts[vector[n]] += coefficients[n] / lead
                term = _combine(body, parts)
                row[term] = row.get(term, 0) + lead

    results: dict[int, int] = {}
    for first, *twins in _pairs_up_to_sign(matrix):
        if not twins or _magnitudes(rows[first]) != _magnitudes(rows[twins[0]]):
            results.update((n, _combine(body, rows[n])) for n in (first, *twins))
            continue
        alike = {term: c for term, c in rows[first].items() if c == rows[twins[0]][term]}
        even = _combine(body, alike)
        odd = _combine(body, {term: c for term, c in rows[first].items() if term not in alike})
        results[first] = _apply(body, "add", even, odd)
        results[twins[0]] = _apply(body, "subtract", even, odd)
    return [results[n] for n in range(len(matrix))]


def _magnitudes(row: Sum) -> Sum:
    return {term: abs(coefficient) for term, coefficient in row.items()}


@cache
def _pairs_up_to_sign(lines: Matrix) -> list[list[int]]:
    """Group the numbers of neighbouring lines that have the same magnitudes, in twos."""
    groups = []
    for _, alike in itertools.groupby(range(len(lines)), lambda n: list(map(abs, lines[n]))):
        numbers = list(alike)
        groups += [numbers[start : start + 2] for start in range(0, len(numbers), 2)]
    return groups


def _combine(body: Body, parts: Sum) -> int:
    # A coefficient of 1 in front saves a multiplication.
    ordered = sorted(parts.items(), key=lambda part: part[1] != 1)
    if not ordered:
        return _constant(body, 0)
    total, coefficient = ordered[0]
    if coefficient != 1:
        total = _apply(body, "multiply", total, _constant(body, coefficient))
    for term, coefficient in ordered[1:]:
        if abs(coefficient) == 1:
            total = _apply(body, "add" if coefficient > 0 else "subtract", total, term)
        else:
            total = _apply(body, "multiply_add", term, _constant(body, coefficient), total)
    return total


def _constant(body: Body, number: float) -> int:
    return body.add(Term(Constant(number), (), DType.FLOAT))


def _apply(body: Body, op: str, *terms: int) -> int:
    return body.add(Term(Map(op), terms, DType.FLOAT))
