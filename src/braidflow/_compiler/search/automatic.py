"""A graph's automatic layout: searched by the first rank or read from a file, and shared."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import replace

from braidflow._base.errors import PlanningError
from braidflow._checkpoint.together import on_first_rank
from braidflow._compiler.ir.job import Job
from braidflow._compiler.ir.options import Options
from braidflow._compiler.search import problem
from braidflow._compiler.search.files import read_json, write_json
from braidflow._compiler.search.found import Found, apply, stage_homes
from braidflow._compiler.search.search import Request, prepared, search, whole_placement
from braidflow._tensor.comm import world
from braidflow._tensor.layout.layout import Placement


class AutomaticLayout:
    def __init__(self, request: Request, file: str | os.PathLike[str] | None) -> None:
        self.request, self._file = request, file
        self.found: Found | None = None
        self._whole: Placement | None = None

    @property
    def stages(self) -> list[Placement]:
        """Where the variables lie after a first compilation has cut a pipeline."""
        if self.found is None or self._whole is None or not self.found.stages:
            return []
        return stage_homes(self._whole, len(set(self.found.stages.values())))

    def lay_out(self, job: Job, options: Options, slots: Mapping[str, int]) -> tuple[Job, Options]:
        request = self.request
        if (whole := self._whole or whole_placement(job)) is None:
            if request.memory_limit or request.stages > 1 or self._file:
                raise PlanningError(f"{job.name} has only local tensors: make its model global")
            return job, options
        job = prepared(job, request)
        told = on_first_rank(
            lambda: self._find(job, options, slots, whole).to_json(), PlanningError
        )
        found = Found.from_json(told, "the search's result")
        # A layout from a file may have been found for a job with more ops, or with fewer.
        keys = problem.keys(job, problem.is_folded([*found.variables, *found.ops]))
        result = apply(found, job, keys, whole, options)
        self.found, self._whole = found, whole
        return result

    def save(self, path: str | os.PathLike[str]) -> None:
        if self.found is None:
            raise PlanningError("there is no layout yet: call the graph, or its explain(), first")
        if world.get_rank() == 0:
            write_json(path, self.found.to_json())

    def _find(
        self, job: Job, options: Options, slots: Mapping[str, int], whole: Placement
    ) -> Found:
        if self._file is not None:
            return Found.from_json(read_json(self._file), self._file)
        # A later plan shares the variables, and so must share the cut.
        cut = self.found.stages if self.found else {}
        return search(job, options, slots, replace(self.request, cut=cut), whole)
