"""Test parallel code with pytest, on real ranks."""

from __future__ import annotations

import functools
import inspect
import unittest
from collections.abc import Callable, Mapping
from typing import Any

import torch

from braidflow._base.errors import LaunchError
from braidflow._base.rank_variables import get_world_size
from braidflow._tensor.global_tensor import GlobalTensor
from braidflow._tools.launcher.calling import launch

__all__ = ["assert_close", "on_ranks"]

_COUNT = "ranks"


def on_ranks(
    *counts: int, timeout: float | None = 300
) -> Callable[[Callable[..., object]], Callable[..., None]]:
    """Make a pytest test run through `flow.launch`, once for each number of ranks.

    The test fails if it fails on any rank. Its fixtures and parameters are made once and copied
    to the ranks, so all share one `tmp_path`. A parameter named `ranks` gets the count.

    Under `braidflow run --ranks N -m pytest`, the test runs on those ranks if `N` is one of
    `counts`, and its other cases are skipped.
    """
    import pytest

    if not counts or not all(isinstance(count, int) and count > 0 for count in counts):
        raise LaunchError(f"on_ranks takes numbers of ranks, as in @on_ranks(2, 3), not {counts}")

    def decorate(test: Callable[..., object]) -> Callable[..., None]:
        if not inspect.isfunction(test) or inspect.iscoroutinefunction(test):
            raise TypeError(f"on_ranks decorates a plain test function or method, not {test!r}")
        signature = inspect.signature(test)

        @functools.wraps(test)
        def launching(*args: object, **kwargs: Any) -> None:
            __tracebackhide__ = True
            # pytest passes no parameters to a method of a unittest.TestCase.
            given = [kwargs.pop(_COUNT)] if _COUNT in kwargs else counts
            wanted = [count for count in given if get_world_size() in (1, count)]
            if not wanted:
                pytest.skip(f"needs {given[0]} ranks, and the run has {get_world_size()}")
            for count in wanted:
                named = kwargs | ({_COUNT: count} if _COUNT in signature.parameters else {})
                _run(functools.partial(test, *map(_sendable, args), **named), count, timeout)

        parameters = [p for p in signature.parameters.values() if p.name != _COUNT]
        parameters.append(inspect.Parameter(_COUNT, inspect.Parameter.KEYWORD_ONLY))
        parameters.sort(key=lambda parameter: parameter.kind)
        vars(launching)["__signature__"] = signature.replace(parameters=parameters)
        return pytest.mark.parametrize(_COUNT, counts, ids="{}ranks".format)(launching)

    return decorate


def _sendable(argument: object) -> object:
    """Copy a `unittest.TestCase` without its runner. The ranks need only what `setUp` added."""
    if not isinstance(argument, unittest.TestCase) or get_world_size() > 1:
        return argument
    twin = type(argument)()
    for name, value in vars(argument).items():
        if not inspect.ismethod(value):
            vars(twin).setdefault(name, value)
    return twin


def _run(test: Callable[[], object], count: int, timeout: float | None) -> None:
    import pytest

    __tracebackhide__ = True
    if get_world_size() > 1:
        test()
        return
    try:
        outcomes = launch(functools.partial(_outcome_of, test), count, timeout=timeout)
    except Exception as error:
        raise error.with_traceback(None) from None  # Its note has the test's own frames.
    if all(outcomes) and (first := outcomes[0]):
        verdict, reason = first
        getattr(pytest, verdict)(reason)


def _outcome_of(test: Callable[[], object]) -> tuple[str, str | None] | None:
    """Run a test. A skip or an xfail is returned, since pytest's exceptions cannot be pickled."""
    import pytest

    try:
        test()
    except pytest.skip.Exception as skipped:
        return "skip", skipped.msg
    except pytest.xfail.Exception as expected:
        return "xfail", expected.msg
    except pytest.fail.Exception as failed:
        raise AssertionError(failed.msg).with_traceback(failed.__traceback__) from None
    return None


def assert_close(actual: object, expected: object, **options: Any) -> None:
    """`torch.testing.assert_close`, on the whole values of global tensors. All ranks must call.

    Either side may be a tensor of any kind, an array, a number, or dicts and lists of them.
    Devices are not compared, unless `check_device=True`.
    """
    __tracebackhide__ = True
    options.setdefault("check_device", False)
    torch.testing.assert_close(_plain(actual), _plain(expected), **options)


def _plain(value: object) -> object:
    if isinstance(value, Mapping):
        return {key: _plain(entry) for key, entry in value.items()}
    if isinstance(value, (list, tuple)):
        return [_plain(entry) for entry in value]
    if isinstance(value, GlobalTensor):
        value = value._whole()
    if isinstance(value, torch.Tensor):
        return value.detach().as_subclass(torch.Tensor)
    return torch.tensor(value) if hasattr(value, "__array__") else value
