"""Makes `import oneflow` mean braidflow in processes that `braidflow run` did not set up.

Those are the children of multiprocessing, the ranks of torchrun, and
`python -m oneflow.distributed.launch`. This is a single file so that it can never overwrite, or
take precedence over, an installed `oneflow` package.
"""

import importlib
import sys

from braidflow._oneflow.alias import finder

del sys.modules["oneflow"]
finder.install()
importlib.import_module("oneflow")
