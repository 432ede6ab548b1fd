"""PyTorch's switches for its kernel libraries, such as `backends.cudnn.benchmark`."""

import sys

from torch.backends import cuda, cudnn, mkldnn

__all__ = ["cuda", "cudnn", "mkldnn"]
__path__: list[str] = []  # Makes this a package, so that `backends.cudnn` can be imported.

# The modules themselves and not copies, since a switch is set by assigning to one.
sys.modules.update({f"{__name__}.{name}": globals()[name] for name in __all__})
