"""Starting and stopping the processes of a run. Collectives are in `braidflow.comm`."""

import sys as _sys

from braidflow._base import missing_names

__all__: list[str] = []

missing_names.explain_absences(_sys.modules[__name__])
