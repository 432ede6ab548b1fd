import itertools

import pytest
import torch

_numbers = itertools.count()


@pytest.fixture
def name():
    """A job name that the session has not seen."""
    torch.manual_seed(0)
    return f"job{next(_numbers)}"
