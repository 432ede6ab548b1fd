"""Starting and stopping the processes of a run. Collectives are in `braidflow.comm`."""

import sys as _sys

from braidflow import _missing

__all__: list[str] = []

_missing.explain_absences(_sys.modules[__name__])
