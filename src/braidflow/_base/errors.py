"""The errors that braidflow raises.

Each also derives from the built-in class that OneFlow raises in the same place, so that
existing `except` clauses keep working.
"""

from typing import Any

from braidflow._base.source_lines import located as _located


class BraidflowError(Exception):
    """Base of every error below. Its message starts with the line of the user's program."""

    __module__ = "braidflow.errors"  # Tracebacks and pickles name the public module.
    _names_the_line = True

    def __init__(self, *args: object, **kwargs: object) -> None:
        if self._names_the_line and len(args) == 1 and isinstance(args[0], str):
            args = (_located(args[0]),)
        super().__init__(*args, **kwargs)

    def __init_subclass__(cls) -> None:
        if cls.__module__ == __name__:
            cls.__module__ = BraidflowError.__module__


class LayoutError(BraidflowError, RuntimeError):
    """A placement or SBP that is malformed, or does not suit its tensor or op."""


class MissingLayoutError(BraidflowError, ValueError, RuntimeError):
    """A call that needs both a placement and an SBP got only one."""


class TensorKindError(BraidflowError, AssertionError, RuntimeError):
    """A local tensor where a global one is needed, or the reverse."""


class LazyValueError(BraidflowError, AssertionError, RuntimeError):
    """Python code asked for the values of a tensor while its job was being recorded."""


class LazyItemError(BraidflowError, RuntimeError, AssertionError):
    """`item()`, or an op whose result's shape depends on values, was used while recording."""


class JobError(BraidflowError, RuntimeError):
    """A job that cannot be recorded or compiled."""


class RecompileError(BraidflowError, RuntimeError):
    """A call needs a new plan, and the graph's config forbids one."""


class RankError(BraidflowError, RuntimeError):
    """Another rank failed, or runs a different program."""

    _names_the_line = False  # It says where each rank is.


class ArgumentError(BraidflowError, AssertionError, ValueError):
    """An argument outside its range."""


class ArgumentTypeError(BraidflowError, TypeError):
    """An argument of the wrong type."""


class UnsupportedError(BraidflowError, NotImplementedError):
    """Something that braidflow cannot do, or that a subclass has left undefined."""


class LaunchError(BraidflowError, ValueError):
    """A run that cannot start as it was asked to."""

    _names_the_line = False


class OptimizerError(BraidflowError, RuntimeError):
    """An update that cannot be done, or an option that an optimizer lacks."""


class CapacityError(BraidflowError, RuntimeError):
    """An embedding needs more rows than its store was given room for."""


class ShapeError(BraidflowError, RuntimeError):
    """Tensors whose shapes or dtypes do not suit an op."""


class GraphArgumentError(BraidflowError, NotImplementedError, TypeError):
    """A graph's input or output holds something that a plan cannot carry."""


class GraphSetupError(BraidflowError, ValueError, AssertionError, RuntimeError):
    """A graph whose modules, optimizers and `build` do not fit together."""


class GraphAttributeError(BraidflowError, AttributeError):
    """An attribute that a graph cannot hold, or that a module has and a graph lacks."""


class PlanningError(BraidflowError, RuntimeError):
    """No layout fits, or a file that describes a layout or a cluster is wrong."""


class SimulatedCall(PlanningError):
    """A graph was called in a simulated run, without its other ranks. `report` explains it."""

    report: Any


class BackwardError(BraidflowError, RuntimeError):
    """A backward pass that autograd refuses, or that fails on its way."""


# OneFlow raises a class of its own with this name, which docs/eager.md promises to every program.
BackwardError.__name__ = "Exception"


class CollectiveError(BraidflowError, AssertionError, RuntimeError):
    """A collective on local tensors whose arguments are invalid, or differ between ranks."""


class ScopeError(BraidflowError, AssertionError, ValueError, RuntimeError):
    """A scope attribute, a set of devices or a mode that is unknown or malformed."""


class SymbolError(BraidflowError, AssertionError, LookupError):
    """A symbol that is not in storage, or a key that already holds one."""


class SessionError(BraidflowError, ValueError, RuntimeError):
    """A call that the session's status does not allow."""


class MessageError(BraidflowError, ValueError, RuntimeError):
    """A protobuf message that is damaged, of the wrong type, or cannot hold what it is given."""


class CheckpointError(BraidflowError, RuntimeError):
    """A file of weights that cannot be read, or does not suit the model."""


class SavedModelError(BraidflowError, ValueError, RuntimeError):
    """A model that cannot be saved or exported, or a saved one that is missing or damaged."""

    _names_the_line = False  # A server sends these to its clients.


class InferenceInputError(BraidflowError, ValueError, AssertionError):
    """Inputs whose names, shapes, dtypes or batch size a saved model does not take."""

    _names_the_line = False  # A server sends these to its clients.


class DataError(BraidflowError, ValueError, RuntimeError):
    """A reader's file that is missing, truncated or damaged, or a record that does not decode."""


class MissingExtraError(BraidflowError, ImportError):
    """A feature whose optional packages are not installed."""

    _names_the_line = False


class NoCheckpointError(CheckpointError, NotImplementedError, ValueError):
    """A path to load at which there is nothing."""


class UnsuitableCheckpointError(CheckpointError):
    """An intact checkpoint that does not fit the model, or needs a newer release."""


class FunctionError(BraidflowError, AssertionError, RuntimeError):
    """A global function whose body, annotation and config do not fit, or a misplaced call."""


class AnnotationError(BraidflowError, NotImplementedError):
    """A global function's parameter or result lacks an annotation from `oneflow.typing`."""


class VariableError(BraidflowError, AssertionError, RuntimeError):
    """A variable that is declared twice, or is given another shape or dtype than it has."""
