"""Makes `import oneflow` mean braidflow in processes that `braidflow run` did not set up.

Those are the children of multiprocessing, the ranks of torchrun, and
`python -m oneflow.distributed.launch`. This is a single file so that it can never overwrite, or
take precedence over, an installed `oneflow` package.
"""

import importlib
import sys

from braidflow._oneflow.alias import finder

sys.modules.pop("oneflow", None)
finder.install()
alias = importlib.import_module("oneflow")

if __name__ == "__main__":  # Many of OneFlow's programs begin their log with this report.
    if sys.argv[1:] != ["--doctor"]:
        sys.exit("usage: python -m oneflow --doctor")
    print(f"path: {__file__}\nversion: {alias.__version__}")
    print(f"This is braidflow {sys.modules['braidflow'].__version__}: see `braidflow doctor`.")
