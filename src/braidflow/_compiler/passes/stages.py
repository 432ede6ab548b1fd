"""Pipeline stages: spread them from the marked scopes to every op and variable, by dataflow."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

from braidflow._compiler.ir.analysis import only_rearranges
from braidflow._compiler.ir.job import Accumulate, Cut, Gradient, Job, Op, ToLayout, Value
from braidflow._compiler.ir.options import Options
from braidflow._tensor.layout.layout import Placement, moved


class _Place(NamedTuple):
    stage: int
    placement: Placement | None


def stage_placements(job: Job) -> dict[int, Placement]:
    """Return each stage's placement; nothing if there is only one placement, and so no pipeline."""
    scopes = dict.fromkeys(op.origin.scope for op in job.ops)
    found = {s.stage or 0: s.placement for s in scopes if s.placement}
    # One placement scope is enough, if the tensors come from elsewhere.
    used = {s.placement for s in scopes if s.placement}
    used |= {v.layout.placement for op in job.ops if found for v in op.inputs if v.layout}
    return dict(sorted(found.items())) if len(used) > 1 else {}


def assign_stages(job: Job, options: Options) -> Job:
    """Give each op a stage, and move each variable to the first stage that reads it."""
    if not (placements := stage_placements(job)):
        return job
    job = _StageAssigner(job, placements).run()
    if not options.sweeps:
        return job
    # A stage copies an earlier sweep's ops where it first reads them. Later passes share the first
    # conversion of a value among its readers, so it must belong to the earliest sweep.
    return job.rewritten(
        sorted(job.ops, key=lambda op: (op.origin.phase == "update", op.origin.sweep))
    )


class _StageAssigner:
    """Walks the ops, and gives each the stage of its scope, or else that of its operands.

    An op that reads nothing from a stage, such as one that makes a mask, stays unplaced. Each stage
    that reads its result gets a copy of the op.
    """

    def __init__(self, job: Job, placements: dict[int, Placement]) -> None:
        self._job, self._placements = job, placements
        self._ops: list[Op] = []
        self._places: dict[Value, _Place] = {}
        self._by_node: dict[int | None, _Place] = {}
        """The place of each autograd node's forward op, which its backward ops share."""
        self._backward: set[Value] = set()
        self._gradients: set[Value] = set()
        self._unplaced: dict[Value, Op] = {}
        self._weights = set(job.gradients)
        self._copies: dict[tuple[Value, _Place], Value] = {}
        self._users: dict[Value, dict[Placement, None]] = {
            feed.value: {} for feed in job.feeds if feed.kind == "variable"
        }
        """The placements that read each variable, in the order of their first reads."""

    def run(self) -> Job:
        for op in self._job.ops:
            if self._follows_gradients(op):
                self._ops.append(op)
                self._gradients.update(op.outputs)
            elif self._stays_unplaced(op):
                self._ops.append(op)
                self._unplaced.update(dict.fromkeys(op.outputs, op))
                if not self._weights.isdisjoint(op.inputs):
                    self._weights.update(op.outputs)
            else:
                self._add(op)
        relocated = {
            variable: replace(variable, layout=moved(variable.layout, next(iter(users))))
            for variable, users in self._users.items()
            # A variable that several stages read and none trains stays where it is.
            if variable.layout and (len(users) == 1 or (users and variable in self._weights))
        }
        return self._job.rewritten(self._ops).with_feeds(relocated)

    def _follows_gradients(self, op: Op) -> bool:
        """Tell whether an op is gradient code, such as clipping, which runs where its input is."""
        reads_one = not op.origin.is_repeated and not self._gradients.isdisjoint(op.inputs)
        return reads_one or isinstance(op.action, Gradient)

    def _stays_unplaced(self, op: Op) -> bool:
        if op.has_effect or any(value in self._places for value in op.inputs):
            return False
        if op.origin.scope.placement is not None and any(v.layout for v in op.outputs):
            return False
        if not self._weights.isdisjoint(op.inputs):
            return only_rearranges(op)
        return op.call is not None or isinstance(op.action, (Accumulate, Cut, ToLayout))

    def _add(self, op: Op) -> None:
        if op.origin.phase == "backward":
            place = self._backward_place(op)
            self._backward.update(op.outputs)
        else:
            place = self._by_node[op.origin.node] = self._forward_place(op)
        if _only_moves(op):
            op = replace(op, action=ToLayout(keeps_sbp=True))
        self._ops.append(self._placed(op, place))
        self._places.update(dict.fromkeys(op.outputs, place))

    def _forward_place(self, op: Op) -> _Place:
        """A forward op goes to the latest stage among its operands, or to that of its weights."""
        scope = op.origin.scope
        found = [self._places[value] for value in op.inputs if value in self._places]
        place = max(found, key=lambda place: place.stage, default=None)
        if scope.placement is not None:
            place = _Place(scope.stage or 0, scope.placement)
        if (asked := _destination(op)) is not None:
            return self._place_at(asked, place.stage if place else 0)
        weights = [v.layout.placement for v in op.inputs if v in self._weights and v.layout]
        if place is None:
            place = _Place(*next(iter(self._placements.items())))
            assert place.placement is not None
            if weights and not set(place.placement._members) <= set(weights[0]._members):
                return self._place_at(weights[0], 0)
        elif scope.placement is None and weights:
            later = self._place_at(weights[0], place.stage)
            return later if later.stage > place.stage else place
        return place

    def _backward_place(self, op: Op) -> _Place:
        """A backward op goes to the stage of its forward op."""
        found = [self._places[value] for value in op.inputs if value in self._backward]
        found = found or [self._places[value] for value in op.inputs if value in self._places]
        inherited = min(found, key=lambda place: place.stage, default=_Place(0, None))
        # The gradient of a move stays where it is, until an op of the earlier stage wants it.
        if isinstance(op.action, ToLayout) or op.origin.node is None:
            return inherited
        # The forward op may be gone, as is the view that autograd takes again after a write.
        if (scope := op.origin.scope).placement is not None:
            inherited = _Place(scope.stage or 0, scope.placement)
        return self._by_node.get(op.origin.node, inherited)

    def _place_at(self, placement: Placement, earliest: int) -> _Place:
        """Return the first stage from `earliest` on that has the placement."""
        stages = (s for s, p in self._placements.items() if s >= earliest and p == placement)
        return _Place(next(stages, earliest), placement)

    def _placed(self, op: Op, place: _Place) -> Op:
        inputs = tuple(self._copy(value, place) for value in op.inputs)
        origin = replace(op.origin, stage=place.stage, placement=place.placement)
        return replace(op, inputs=inputs, origin=origin)

    def _copy(self, wanted: Value, place: _Place) -> Value:
        """Return a stage's own copy of an unplaced value. Any other value is returned as it is."""
        pending = [wanted]
        while pending:
            value = pending[-1]
            op = self._unplaced.get(value) if value.layout else None
            if op is None or (value, place) in self._copies:
                if value in self._users and place.placement is not None:
                    self._users[value][place.placement] = None
                self._copies.setdefault((pending.pop(), place), value)
            elif missing := [v for v in op.inputs if (v, place) not in self._copies]:
                pending += missing
            else:
                outputs = tuple(replace(output) for output in op.outputs)
                self._ops.append(replace(self._placed(op, place), outputs=outputs))
                self._copies.update(
                    {(a, place): b for a, b in zip(op.outputs, outputs, strict=True)}
                )
        return self._copies[wanted, place]


def _destination(op: Op) -> Placement | None:
    """Return the placement that the program moves a tensor to, if the op is such a move."""
    if op.call is not None or not op.outputs or (after := op.outputs[0].layout) is None:
        return None
    before = op.inputs[0].layout
    return None if before and before.placement == after.placement else after.placement


def _only_moves(op: Op) -> bool:
    """Tell whether a conversion only changes the placement, and repeats a provisional SBP."""
    if not isinstance(op.action, ToLayout) or (asked := _destination(op)) is None:
        return False
    before, after = op.inputs[0].layout, op.outputs[0].layout
    return before is not None and (
        op.origin.phase == "backward" or moved(before, asked).plain() is after
    )
