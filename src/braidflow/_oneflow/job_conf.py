"""`config.proto`: a graph's settings as the config message of its job."""

from __future__ import annotations

from typing import Any

from braidflow._oneflow.proto import messages
from braidflow._oneflow.proto.data_types import DATA_TYPES, DTYPES


class LiveJobConf:
    """The message follows the setters, and an edit of it counts as a call of one."""

    def __init__(self, config: Any) -> None:
        self._config = config
        self.message = messages.JobConfigProto()
        self._written = self._precision(), self._steps()

    def synchronized(self) -> Any:
        config, message = self._config, self.message
        edited = self._precision(), self._steps()
        written, self._written = self._written, edited
        if edited[0] != written[0]:
            config.enable_amp(edited[0][0], dtype=DTYPES.get(edited[0][1]))
        if edited[1] != written[1]:
            config.set_gradient_accumulation_steps(edited[1], exact=config._is_exact)
        (message.train_conf if config.training else message.predict_conf).SetInParent()
        if config._amp_dtype is None:
            message.ClearField("enable_auto_mixed_precision")
        else:
            message.enable_auto_mixed_precision = True
            message.mixed_precision_data_type = DATA_TYPES[config._amp_dtype]
        if config._options.micro_batches != self._steps():
            message.num_gradient_accumulation_steps = config._options.micro_batches
        self._written = self._precision(), self._steps()
        return message

    def _precision(self) -> tuple[bool, int]:
        return self.message.enable_auto_mixed_precision, self.message.mixed_precision_data_type

    def _steps(self) -> int:
        return self.message.num_gradient_accumulation_steps or 1
