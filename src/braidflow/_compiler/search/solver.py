"""Choose one signature for each node along one mesh axis, as an integer program for HiGHS."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from braidflow._base.errors import PlanningError
from braidflow._base.extras import require_extra
from braidflow._tensor.layout.layout import Sbp
from braidflow._tensor.layout.signatures import Signature

_EXACT_UP_TO = 5000
"""Programs with more variables are rounded from their linear relaxation, to within `_GAP`."""
_GAP = 1e-2
_TIME_LIMIT_SECONDS = 30


@dataclass
class Node:
    """An op or a feed, with each signature's time and the bytes that it keeps through the step."""

    signatures: list[Signature]
    seconds: list[float]
    memory: list[float]


@dataclass
class Edge:
    """A node's result and its readers. Readers that want the same SBP share one conversion."""

    node: int
    result: int
    readers: Sequence[tuple[int, int]]
    """Each a node and the position of its operand."""
    seconds: Callable[[Sbp, Sbp], float]


@dataclass
class Problem:
    """A graph whose nodes each need a pick: the index of one of their signatures."""

    nodes: list[Node]
    edges: list[Edge]

    def seconds(self, picks: Sequence[int]) -> float:
        chosen = [node.signatures[pick] for node, pick in zip(self.nodes, picks, strict=True)]
        total = sum(node.seconds[pick] for node, pick in zip(self.nodes, picks, strict=True))
        for edge in self.edges:
            wanted = {chosen[node].inputs[operand] for node, operand in edge.readers}
            total += sum(edge.seconds(chosen[edge.node].outputs[edge.result], w) for w in wanted)
        return total

    def memory(self, picks: Sequence[int]) -> float:
        return sum(node.memory[pick] for node, pick in zip(self.nodes, picks, strict=True))

    @property
    def least_memory(self) -> float:
        return sum(min(node.memory) for node in self.nodes)


def solve(problem: Problem, budget: float = math.inf) -> list[int]:
    """Return the fastest picks within a memory budget, which is at least `least_memory`."""
    program = _IntegerProgram()
    picks = [[program.variable(s, binary=True) for s in node.seconds] for node in problem.nodes]
    for columns in picks:
        program.require(dict.fromkeys(columns, 1), 1, 1)
    for edge in problem.edges:
        _add_edge(program, edge, problem.nodes, picks)
    if 0 < budget < math.inf:
        sizes = [size for node in problem.nodes for size in node.memory]
        program.require({c: size / budget for c, size in enumerate(sizes) if size}, 0, 1 + 1e-9)
    values = program.minimize()
    return [int(np.argmax(values[columns])) for columns in picks]


def _add_edge(
    program: _IntegerProgram, edge: Edge, nodes: list[Node], picks: list[list[int]]
) -> None:
    """Charge for the conversions between a result and its readers.

    Each reader gets a variable for each pair (SBP produced, SBP wanted), which the constraints
    set to 1 for the pair that is picked. With several readers, each pair is paid for only once.
    """
    produced = _by_sbp(
        picks[edge.node], [s.outputs[edge.result] for s in nodes[edge.node].signatures]
    )
    is_shared = len(edge.readers) > 1
    conversions: dict[tuple[Sbp, Sbp], int] = {}
    for node, operand in edge.readers:
        wanted = _by_sbp(picks[node], [s.inputs[operand] for s in nodes[node].signatures])
        pairs = {
            (old, new): program.variable(0.0 if is_shared else edge.seconds(old, new))
            for old in produced
            for new in wanted
        }
        for side, options in enumerate((produced, wanted)):
            for sbp, columns in options.items():
                row = {column: 1 for pair, column in pairs.items() if pair[side] == sbp}
                program.require(row | dict.fromkeys(columns, -1), 0, 0)
        for pair, column in pairs.items():
            if is_shared and (seconds := edge.seconds(*pair)) > 0:
                if pair not in conversions:
                    conversions[pair] = program.variable(seconds)
                program.require({conversions[pair]: 1, column: -1}, 0, math.inf)


def _by_sbp(columns: list[int], sbps: list[Sbp]) -> dict[Sbp, list[int]]:
    found: dict[Sbp, list[int]] = {}
    for column, sbp in zip(columns, sbps, strict=True):
        found.setdefault(sbp, []).append(column)
    return found


class _IntegerProgram:
    """A linear program over variables from 0 to 1, some of them binary."""

    def __init__(self) -> None:
        self._costs: list[float] = []
        self._binary: list[bool] = []
        self._entries: list[tuple[int, int, float]] = []
        self._bounds: list[tuple[float, float]] = []

    def variable(self, cost: float, binary: bool = False) -> int:
        self._costs.append(cost)
        self._binary.append(binary)
        return len(self._costs) - 1

    def require(self, row: Mapping[int, float], low: float, high: float) -> None:
        """Constrain a weighted sum of variables, given as weights by column."""
        self._entries += [(len(self._bounds), column, weight) for column, weight in row.items()]
        self._bounds.append((low, high))

    def minimize(self) -> np.ndarray:
        require_extra("search", "the layout search")
        from scipy import optimize, sparse  # type: ignore[import-untyped]

        rows, columns, weights = zip(*self._entries, strict=True)
        shape = len(self._bounds), len(self._costs)
        matrix = sparse.csr_array((np.array(weights, float), (rows, columns)), shape=shape)
        low, high = zip(*self._bounds, strict=True)
        constraints = optimize.LinearConstraint(matrix, low, high)
        costs = np.array(self._costs) * 1e6  # HiGHS takes differences below 1e-7 for ties.
        binary = np.array(self._binary)

        def solved(
            integrality: np.ndarray, least: np.ndarray | int, gap: float
        ) -> optimize.OptimizeResult:
            options = {"mip_rel_gap": gap, "time_limit": _TIME_LIMIT_SECONDS}
            bounds = optimize.Bounds(least, 1)
            return optimize.milp(
                costs,
                integrality=integrality,
                bounds=bounds,
                constraints=constraints,
                options=options,
            )

        if len(costs) <= _EXACT_UP_TO:
            result = solved(binary, 0, 0)
        elif (result := solved(binary * 0, 0, 0)).x is not None:
            # The relaxation makes nearly all picks 0 or 1 already. Fix the 1s, and solve the rest.
            result = solved(binary, 1.0 * (binary & (result.x > 1 - 1e-6)), _GAP)
        if result.x is None:
            raise PlanningError(f"the search found no layout: {result.message}")
        return result.x
