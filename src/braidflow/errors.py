"""The errors that braidflow raises.

Each also derives from the built-in class that OneFlow raises in the same place, so that
existing `except` clauses keep working.
"""


class BraidflowError(Exception):
    """Base of every error below."""


class LayoutError(BraidflowError, RuntimeError):
    """A placement or SBP that is malformed, or does not suit its tensor or op."""


class MissingLayoutError(LayoutError, ValueError):
    """A call that needs both a placement and an SBP got only one."""


class TensorKindError(BraidflowError, AssertionError, RuntimeError):
    """A local tensor where a global one is needed, or the reverse."""


class LazyValueError(BraidflowError, AssertionError, RuntimeError):
    """Python code asked for the values of a tensor while its job was being recorded."""


class JobError(BraidflowError, RuntimeError):
    """A job that cannot be recorded or compiled."""


class RecompileError(BraidflowError, RuntimeError):
    """A call needs a new plan, and the graph's config forbids one."""


class RankError(BraidflowError, RuntimeError):
    """Another rank failed, or runs a different program."""


class ArgumentError(BraidflowError, AssertionError, ValueError):
    """An argument outside its range."""


class LaunchError(BraidflowError, ValueError):
    """A run that cannot start as it was asked to."""


class OptimizerError(BraidflowError, RuntimeError):
    """An update that cannot be done, or an option that an optimizer lacks."""


class ShapeError(BraidflowError, RuntimeError):
    """Tensors whose shapes do not suit an op."""
