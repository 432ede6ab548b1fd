import warnings

import numpy as np
import torch
from devices import device_type, using_device

import braidflow as flow
from braidflow import typing as tp


def in_fresh_session(check, *args):
    flow.clear_default_session()
    flow.config.gpu_device_num(2 if device_type() == "cuda" else 0)
    flow.config.cpu_device_num(2)
    try:
        # The session alone places these programs, which take and give NumPy arrays.
        with using_device("cpu"), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "one process does the work")
            return check(*args)
    finally:
        flow.clear_default_session()


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(np.float32)


def like(array, **options):
    return tp.Numpy.Placeholder(array.shape, torch.from_numpy(array).dtype, **options)


def fixed(rate=0.1):
    return flow.optimizer.PiecewiseConstantScheduler([], [rate])


def configured(**settings):
    config = flow.FunctionConfig()
    for name, value in settings.items():
        getattr(config.train if name.startswith("num_") else config, name)(value)
    return config


def variables():
    return {name: value.numpy() for name, value in flow.get_all_variables().items()}


def leaves():
    return {name: torch.tensor(value, requires_grad=True) for name, value in variables().items()}


def close(found, expected, what=""):
    expected = expected.detach().numpy() if torch.is_tensor(expected) else np.asarray(expected)
    assert (found.shape, found.dtype) == (expected.shape, expected.dtype), what
    np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-5, err_msg=str(what))
