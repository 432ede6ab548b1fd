"""Checkpoints for a training loop: every K steps, the last M kept, and one on SIGTERM."""

from __future__ import annotations

import contextlib
import math
import os
import re
import signal
import threading
import warnings
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

import torch

from braidflow._base import torch_internals
from braidflow._base.errors import ArgumentError, CheckpointError, UnsuitableCheckpointError
from braidflow._base.missing_names import FixedAttributes
from braidflow._checkpoint import files, manifest, random_state
from braidflow._checkpoint.files import MANIFEST, make_folder, os_errors
from braidflow._checkpoint.loading import ReadOptions, load_into
from braidflow._checkpoint.restoring import LoadPlan, state_of, tensors_in
from braidflow._checkpoint.saving import Save, finish_pending, refuse_stale
from braidflow._checkpoint.tensor_files import finiteness
from braidflow._checkpoint.together import gather_all, run_together
from braidflow._checkpoint.tree import Flattened
from braidflow._checkpoint.unpickling import Allowed
from braidflow._tensor.comm import groups, world
from braidflow._tensor.formulas import everything

_STEP = re.compile(r"step-(0|[1-9][0-9]*)")
_RANDOM = "random_state"


class CheckpointManager(FixedAttributes):
    """Keeps `state` in `directory/step-N`. Every rank makes the same calls.

    `state` names graphs, modules, optimizers, tensors, random generators, `mesh.batches` and other
    objects with `state_dict` and `load_state_dict`. What differs by rank comes back to its rank.
    Each rank's default generators of PyTorch, Python and NumPy are saved too.
    """

    def __init__(
        self,
        directory: str | os.PathLike[str],
        state: Mapping[str, object],
        *,
        every: int,
        keep: int = 2,
        background: bool = False,
        allow: Iterable[Allowed] = (),
    ) -> None:
        for name, count in (("every", every), ("keep", keep)):
            if type(count) is not int or count < 1:
                raise ArgumentError(f"{name} must be an int of at least 1, not {count!r}")
        if not isinstance(state, Mapping) or _RANDOM in state:
            raise ArgumentError(f"state must be a dict of objects by name, without {_RANDOM!r}")
        list(tensors_in(state))  # This refuses what cannot be loaded into.
        self._directory, self._state = Path(directory).absolute(), {**state, _RANDOM: _Generators()}
        self._every, self._keep, self._background = every, keep, background
        self._options = ReadOptions(tuple(allow))
        self._is_asked_to_stop = False

    def steps(self, total: int) -> Iterator[int]:
        """Resume, then yield the number of each step that remains, counting from 0.

        Saves after every K steps and the last. After a SIGTERM to any rank, all save at the
        end of one step and exit with status 143.
        """
        for each in self._state.values():
            if hasattr(each, "_require_unread"):  # As `mesh.batches` has.
                each._require_unread()
        with self._noting_sigterm():
            for step in range(self.resume(), total):
                yield step
                stops = self._any_is_asked_to_stop()
                if stops or (step + 1) % self._every == 0 or step + 1 == total:
                    self.save(step + 1)
                if stops:
                    finish_pending()
                    raise SystemExit(128 + signal.SIGTERM)
            finish_pending()
        if self._is_asked_to_stop:  # It came during the last save.
            raise SystemExit(128 + signal.SIGTERM)

    def resume(self) -> int:
        """Load the newest whole checkpoint and return its step, or 0 if there is none."""
        finish_pending()
        found = run_together(gather_all, lambda: self._survey() if world.get_rank() == 0 else [])[0]
        steps = [step for step, condition in found if condition != "unfinished"]
        for step, condition in reversed(found):
            if condition == "unfinished":
                self._warn(f"{self._path(step)}: it has no {MANIFEST}: the save did not finish")
                continue
            try:
                if condition == "lost":
                    raise CheckpointError(
                        f"{self._path(step)}: its {MANIFEST} is missing; put it back, or "
                        "remove the folder"
                    )
                load_into(self._path(step), self._state, gather_all, self._options)
            except CheckpointError as error:
                # Starting afresh would go on to overwrite what might yet be rescued.
                if step == steps[0] or isinstance(error, UnsuitableCheckpointError):
                    raise
                self._warn(f"{error}; trying an older checkpoint")
            else:
                return step
        return 0

    def save(self, step: int) -> None:
        """Save the state as that after `step` steps, and remove what is then too old."""
        if type(step) is not int or step < 0:
            raise ArgumentError(f"step must be an int of at least 0, not {step!r}")
        flat = Flattened(state := state_of(self._state))
        run_together(gather_all, lambda: refuse_stale(flat))
        saving = Save(
            state,
            flat,
            self._path(step),
            is_collective=True,
            needs_folder=True,
            notes_finiteness=True,
        )
        saving.run(self._background, afterwards=lambda: self._prune(step))

    def _path(self, step: int) -> Path:
        return self._directory / f"step-{step}"

    def _all_steps(self) -> list[int]:
        make_folder(self._directory)
        with os_errors(self._directory):
            matches = filter(None, map(_STEP.fullmatch, os.listdir(self._directory)))
            return sorted(int(match[1]) for match in matches if self._path(int(match[1])).is_dir())

    def _whole_steps(self) -> list[int]:
        return [step for step in self._all_steps() if files.is_whole(self._path(step))]

    def _survey(self) -> list[tuple[int, str]]:
        """Return each step that has a folder, and whether that is whole, lost or unfinished."""

        def condition(path: Path) -> str:
            if files.is_whole(path):
                return "whole"
            return "lost" if files.has_lost_manifest(path) else "unfinished"

        return [(step, condition(self._path(step))) for step in self._all_steps()]

    def _warn(self, message: str) -> None:
        if world.get_rank() == 0:
            warnings.warn(message, stacklevel=3)

    def _prune(self, newest: int) -> None:
        """Beside the last few, keep the newest from before any value became NaN or infinite."""
        steps = [step for step in self._whole_steps() if step <= newest]
        kept = steps[-self._keep :]
        if len(steps) > len(kept):
            kept.append(min(reversed(steps), key=lambda step: _count_non_finite(self._path(step))))
        for step in self._all_steps():
            if step < newest and step not in kept and not self._path(step).is_symlink():
                files.remove(self._path(step))

    def _any_is_asked_to_stop(self) -> bool:
        if world.get_world_size() == 1:
            return self._is_asked_to_stop
        with torch_internals.real_tensors():
            votes = torch.tensor([int(self._is_asked_to_stop)], device="cpu")
            groups.group(range(world.get_world_size())).all_reduce(votes)()
            return bool(votes)

    @contextlib.contextmanager
    def _noting_sigterm(self) -> Iterator[None]:
        if threading.current_thread() is not threading.main_thread():
            raise CheckpointError("steps() handles SIGTERM, which only the main thread can")
        self._is_asked_to_stop, process = False, os.getpid()

        def note(number: int, frame: object) -> None:
            if os.getpid() != process:  # A forked data loader, which must still die of it.
                os._exit(128 + number)
            self._is_asked_to_stop = True

        before = signal.signal(signal.SIGTERM, note)
        try:
            yield
        finally:
            signal.signal(signal.SIGTERM, signal.SIG_DFL if before is None else before)


class _Generators:
    """Every rank's default random generators, as one more entry of the state."""

    def state_dict(self) -> dict[str, torch.Tensor]:
        return {
            "ranks": random_state.capture(is_global=True),
            "others": random_state.capture_others(),
        }

    def _plan_load(self, plan: LoadPlan, saved: Mapping[str, torch.Tensor]) -> None:
        plan.call(random_state.restorer(saved["ranks"]))
        if "others" in saved:
            plan.call(random_state.others_restorer(saved["others"]))


def _count_non_finite(folder: Path) -> tuple[float, float]:
    """Count the tensors with a NaN, then those with an infinity, which a mask may have too."""
    try:
        found = [
            {p.finiteness or finiteness(p.stored, everything(p.stored.shape)) for p in each.pieces}
            for each in manifest.from_folder(folder).tensors
        ]
    except CheckpointError:
        return math.inf, math.inf
    return sum("nan" in kinds for kinds in found), sum("inf" in kinds for kinds in found)
