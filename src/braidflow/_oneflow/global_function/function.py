"""The `global_function` decorator."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from braidflow._base.errors import ArgumentError, FunctionError
from braidflow._oneflow.global_function import devices, results, state
from braidflow._oneflow.global_function.consistent import ConsistentStep
from braidflow._oneflow.global_function.function_config import FunctionConfig, FunctionDesc
from braidflow._oneflow.global_function.interpreting import default_devices_of
from braidflow._oneflow.global_function.mirrored import MirroredStep
from braidflow._oneflow.global_function.recording import Recording
from braidflow._oneflow.global_function.typing import Parameters
from braidflow._oneflow.scopes import runtime_mode
from braidflow._oneflow.scopes.session import default_session


class GlobalFunction:
    __name__: str

    def __init__(self, desc: FunctionDesc) -> None:
        functools.update_wrapper(self, desc.job_func)
        self._desc, self._parameters = desc, Parameters(desc.job_func)
        results.require_known(self._parameters.returns)
        self._step: ConsistentStep | MirroredStep | None = None
        self._devices = 0
        self._program = state.program()
        self._program.unrecorded.append(self)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        with state.lock:
            step = self._recorded()
            return step.run(self._parameters.checked(args, kwargs, self._devices))

    def _recording(self) -> Recording:
        """Return the function's job, for saving it."""
        with state.lock:
            return self._recorded().recording()

    def _recorded(self) -> ConsistentStep | MirroredStep:
        state.require_normal_mode(f"a call of {self.__name__}")
        if self._program is not state.program():
            raise FunctionError(f"clear_default_session() has dropped {self.__name__}")
        self._program.record_functions()
        return self._step or self._record()

    def _record(self) -> ConsistentStep | MirroredStep:
        session = default_session()
        session.TryInit()
        self._program.has_started = True
        self._devices = default_devices_of(session, self._desc).parallel_num
        if not devices.has_real_ranks():
            self._program.advise_ranks(self._devices)
        view = self._desc.function_attribute.default_distribute_strategy
        takes_lists = any(each.is_list for each in self._parameters.placeholders)
        if takes_lists and view is not None and not view.is_mirrored and self._devices > 1:
            raise FunctionError(f"{self.__name__} takes a ListNumpy, so its view must be mirrored")
        if takes_lists or (view is not None and view.is_mirrored):
            self._step = MirroredStep(self._desc, self._parameters, self._devices)
        else:
            self._step = ConsistentStep(self._desc, self._parameters)
        return self._step


def global_function(
    type: str | FunctionConfig = "predict", function_config: FunctionConfig | None = None
) -> Callable[[Callable[..., Any]], GlobalFunction]:
    """Make a function a `"train"` or `"predict"` job, which is called with NumPy arrays."""
    state.require_normal_mode("global_function")
    if isinstance(type, FunctionConfig) and function_config is None:
        function_config = type
        type = "train" if type.function_desc.job_config_proto.has_train_conf() else "predict"
    if type not in ("train", "predict"):
        raise ArgumentError(f'write @global_function("train") or ("predict"), not with {type!r}')
    config = FunctionConfig() if function_config is None else function_config
    if not isinstance(config, FunctionConfig):
        raise ArgumentError(f"function_config is a flow.FunctionConfig, not {config!r}")

    def decorate(function: Callable[..., Any]) -> GlobalFunction:
        desc = config.function_desc._copy_for(function)
        getattr(desc.job_config_proto, f"mutable_{type}_conf")()
        return GlobalFunction(desc)

    return decorate


def global_function_or_identity(*args: Any, **kwargs: Any) -> Callable[[Any], Any]:
    if runtime_mode.current_mode() == runtime_mode.GLOBAL_MODE:
        return lambda function: function
    return global_function(*args, **kwargs)
