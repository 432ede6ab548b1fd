"""What `flow.launch` and its ranks leave for each other, in a folder only the user can read."""

from __future__ import annotations

import contextlib
import functools
import io
import linecache
import marshal
import pickle
import sys
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from types import CodeType
from typing import IO, Any

import cloudpickle  # type: ignore[import-untyped]
import torch

from braidflow._base.errors import LaunchError, RankError
from braidflow._tensor.global_tensor import GlobalTensor
from braidflow._tensor.local import Parameter

_STARTERS = ("braidflow", __package__)  # The packages that call the function.


class Parcels:
    """The caller and each rank have one of these, on the same folder."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        # The call's classes go back by number. A copy would overwrite the original's methods.
        self._classes: list[type] = []

    def write_call(self, fn: Callable[..., Any], args: Any, kwargs: Any) -> None:
        # A notebook's cells exist only in this cache, and tracebacks should show their lines.
        sources = {n: e for n, e in linecache.cache.copy().items() if len(e) == 4 and e[1] is None}
        with open(self._folder / "call", "wb") as file, _copying_module_of(fn):
            pickle.dump((sys.path, sys.argv, sources), file)
            pickler = _Pickler(file)
            try:
                pickler.dump((fn, args, kwargs))
            except (TypeError, RuntimeError, pickle.PicklingError) as error:
                raise LaunchError(
                    f"cannot send {getattr(fn, '__name__', 'the function')} to the ranks: {error}. "
                    "Its arguments and the outer variables that it uses are copied, so create "
                    "that object inside the function"
                ) from None
            self._classes = list(pickler.classes)
            pickler.dump(self._classes)

    def read_call(self) -> tuple[Callable[..., Any], tuple[Any, ...], dict[str, Any]]:
        with open(self._folder / "call", "rb") as file:
            sys.path[:], sys.argv[:], sources = pickle.load(file)
            linecache.cache.update(sources)
            unpickler = pickle.Unpickler(file)
            call, self._classes = unpickler.load(), unpickler.load()
        return call

    def write_result(self, rank: int, result: Any) -> None:
        with open(draft := self._path(rank, "unfinished"), "wb") as file:
            try:
                _ReplyPickler(file, self._classes).dump(result)
            except (TypeError, pickle.PicklingError) as error:
                raise LaunchError(
                    f"cannot send the function's result back: {error}. Return tensors, arrays, "
                    "state dicts or other values that can be pickled"
                ) from None
        draft.rename(self._path(rank, "result"))

    def is_unfinished(self, rank: int) -> bool:
        return self._path(rank, "unfinished").exists()

    def read_result(self, rank: int) -> Any:
        if not (path := self._path(rank, "result")).exists():
            raise RankError(f"rank {rank} exited before its function returned: return, do not exit")
        with open(path, "rb") as file:
            return _ReplyUnpickler(file, self._classes).load()

    def write_error(self, rank: int, error: Exception) -> None:
        """Leave the exception, unless it would not arrive as it is, and its traceback as text."""
        entry = error.__traceback__
        while entry and str(entry.tb_frame.f_globals.get("__package__")) in _STARTERS:
            entry = entry.tb_next
        shown = traceback.TracebackException(type(error), error, entry)
        text = "".join(shown.format()).removesuffix("".join(shown.format_exception_only()))
        with contextlib.suppress(Exception):
            _ReplyPickler(data := io.BytesIO(), self._classes).dump((error, text))
            arrived, _ = _ReplyUnpickler(io.BytesIO(data.getvalue()), self._classes).load()
            if str(arrived) == str(error):
                self._path(rank, "error").write_bytes(data.getvalue())

    def read_error(self, rank: int) -> tuple[Exception, str] | None:
        with contextlib.suppress(Exception), open(self._path(rank, "error"), "rb") as file:
            return _ReplyUnpickler(file, self._classes).load()
        return None

    def write_position(self, rank: int, position: str) -> None:
        self._path(rank, "position").write_text(position, encoding="utf-8")

    def read_position(self, rank: int) -> str:
        if self._path(rank, "result").exists():
            return "has returned"
        with contextlib.suppress(FileNotFoundError):
            return self._path(rank, "position").read_text(encoding="utf-8")
        return "was still starting, or does not answer"

    def _path(self, rank: int, kind: str) -> Path:
        return self._folder / f"{rank}.{kind}"


class _Pickler(cloudpickle.Pickler):
    def __init__(self, file: IO[bytes]) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self.classes: list[type] = []

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, CodeType):  # cloudpickle would drop the name of its file.
            return marshal.loads, (marshal.dumps(value),)
        if isinstance(value, type):
            self.classes.append(value)
        return super().reducer_override(value)


class _ReplyPickler(_Pickler):
    """The caller is in no placement, and may have no GPU."""

    def __init__(self, file: IO[bytes], known: list[type]) -> None:
        super().__init__(file)
        self._numbers = {id(cls): number for number, cls in enumerate(known)}

    def persistent_id(self, value: Any) -> int | None:
        return self._numbers.get(id(value))

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, GlobalTensor):
            values = value._whole()
        elif isinstance(value, torch.Tensor) and value.is_cuda:
            values = value.detach().cpu()
        else:
            return super().reducer_override(value)
        if isinstance(value, torch.nn.Parameter):
            return Parameter, (values, value.requires_grad)
        return values.requires_grad_(value.requires_grad).__reduce_ex__(pickle.HIGHEST_PROTOCOL)


class _ReplyUnpickler(pickle.Unpickler):
    def __init__(self, file: IO[bytes], known: list[type]) -> None:
        super().__init__(file)
        self._known = known

    def persistent_load(self, number: int) -> type:
        return self._known[number]


@contextlib.contextmanager
def _copying_module_of(fn: Any) -> Iterator[None]:
    """Send code in place of names if the ranks could not import it, as when pytest loaded it."""
    name = getattr(fn, "__module__", None) or "__main__"
    with contextlib.ExitStack() as undo:
        if isinstance(fn, functools.partial):
            for part in (fn.func, *filter(callable, fn.args)):
                undo.enter_context(_copying_module_of(part))
        elif name != "__main__" and name in sys.modules and not _can_be_sent(name):
            cloudpickle.register_pickle_by_value(sys.modules[name])
            undo.callback(cloudpickle.unregister_pickle_by_value, sys.modules[name])
        yield


def _can_be_sent(module: str) -> bool:
    return module in cloudpickle.list_registry_pickle_by_value() or any(
        finder.find_spec(module.partition(".")[0], None) for finder in sys.meta_path
    )
