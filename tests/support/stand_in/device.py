"""The Python half of the stand-in's devices: `torch.cuda`, and the count of host syncs."""

import contextlib
import types
import warnings

import torch
import torch.distributed as dist

from stand_in import graphs, kernels, nccl

GPUS = 8
library = None


def host_syncs():
    """How often this process has waited for a device so far."""
    return library.sync_count()


@contextlib.contextmanager
def claiming_cudnn():
    """Have PyTorch choose cuDNN's ops where it would on a GPU. They have no kernels here."""
    library.set_cudnn(True)
    try:
        yield
    finally:
        library.set_cudnn(False)


def install(loaded):
    global library
    library = loaded
    library.start()
    for op in ("copy_", "convolution", "convolution_backward", "native_group_norm"):
        library.run_on_cpu(op.encode())
    _patch_module(GPUS)
    kernels.register()
    graphs.install(host_syncs)
    dist.ProcessGroupNCCL = nccl.Nccl


def _patch_module(count):
    cuda, generator = torch.cuda, torch.ops.stand_in.generator()
    index = lambda d: d if isinstance(d, int) else torch.device(d).index  # noqa: E731

    def exchange(device):
        old = library.get_device()
        if device >= 0:
            library.set_device(device)
        return old

    properties = types.SimpleNamespace(
        name="stand-in", major=8, minor=0, total_memory=80 << 30, multi_processor_count=108
    )
    properties.memory_clock_rate, properties.memory_bus_width = 1_593_000, 5120
    nothing = ("_lazy_init", "init", "empty_cache")
    changes = dict.fromkeys(nothing, lambda *_, **__: None) | {
        "_lazy_call": lambda call, **_: call(),
        "synchronize": lambda *_, **__: library.synchronize(),
        "is_available": lambda: True,
        "is_initialized": lambda: True,
        "device_count": lambda: count,
        "current_device": lambda: library.get_device(),
        "set_device": lambda device: library.set_device(index(device)),
        "_exchange_device": exchange,
        "_maybe_exchange_device": lambda device: exchange(device),  # Dynamo needs two functions.
        "max_memory_reserved": lambda *_, **__: 0,
        "is_bf16_supported": lambda *_, **__: True,
        "get_device_capability": lambda *_, **__: (8, 0),
        "get_device_properties": lambda *_, **__: properties,
        "default_generators": (generator,) * count,
    }
    for module in (cuda, cuda.random, cuda.graphs):
        vars(module).update(
            {k: v for k, v in changes.items() if module is cuda or k in vars(module)}
        )
    cuda._initialized = True
    warnings.filterwarnings("ignore", "PyTorch was compiled without cuDNN")

    def clone(storage):  # A CPU build refuses UntypedStorage(device="cuda").
        with torch._C.DisableTorchFunction():
            whole = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
            return whole.clone().untyped_storage()

    def to(storage, *, device, non_blocking=False):
        with torch._C.DisableTorchFunction():
            whole = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
            return whole.to(device).untyped_storage()

    torch.UntypedStorage.clone, torch.UntypedStorage.to = clone, to
