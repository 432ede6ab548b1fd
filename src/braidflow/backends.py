"""PyTorch's switches for its kernel libraries, such as `backends.cudnn.benchmark`."""

from torch.backends import cuda, mkldnn

from braidflow._base.namespaces import facade, register_submodule
from braidflow._oneflow.switches import cudnn

__all__ = ["cuda", "cudnn", "mkldnn"]

# The modules themselves and not copies, since a switch is set by assigning to one.
register_submodule(__name__, "cuda", cuda)
register_submodule(__name__, "cudnn", cudnn)
register_submodule(__name__, "mkldnn", mkldnn)
facade(__name__)
