"""Mixed precision: `autocast`, and the loss scaling settings that a graph can be given."""

from torch import autocast

from braidflow._base.namespaces import facade
from braidflow._eager.optim.gradients import GradScaler, StaticGradScaler

__all__ = ["GradScaler", "StaticGradScaler", "autocast"]

facade(__name__)
