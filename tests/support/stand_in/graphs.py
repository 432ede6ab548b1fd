"""The stand-in's CUDA graphs, under PyTorch's own `torch.cuda.graph`. Its streams are only names.

A capture lists the ops with their operands' memory, and leaves no effect. A replay repeats them on
that memory, with the values that the CPU's tensors had. A host sync spoils a capture, which then
fails as PyTorch 2.11's does: the stream, the allocator and the generator stay as they were in it.
"""

import itertools
import types

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

state = types.SimpleNamespace(stream=None, open_pools=set(), generator_captures=False, replays=0)
_pools = itertools.count(1)


class Stream:
    def __init__(self):
        self.device = torch.device("cuda", torch.cuda.current_device())


def _end_pool(device, pool):
    if pool not in state.open_pools:
        raise RuntimeError("endAllocatePool: not currently recording to mempool_id")
    state.open_pools.remove(pool)


def _pinned(tensor):
    return tensor.data if tensor.is_cuda else tensor.clone()


class _Listing(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls, self.overwritten = [], []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        named = dict(zip((each.name for each in op._schema.arguments), args, strict=False)) | kwargs
        for each in op._schema.arguments:
            if each.is_write:
                written = filter(torch.is_tensor, tree_leaves(named.get(each.name)))
                self.overwritten += [(tensor.data, tensor.clone()) for tensor in written]
        operands = tree_map_only(torch.Tensor, _pinned, (args, kwargs))
        results = op(*args, **kwargs)
        if not op.is_view:
            self.calls.append((op, *operands, tree_map_only(torch.Tensor, _pinned, results)))
        return results


class Graph:
    def capture_begin(self, pool=None, **_):
        self._pool, self._listing = pool or next(_pools), _Listing()
        self._syncs, self._random = self.host_syncs(), torch.cuda.get_rng_state()
        state.open_pools.add(self._pool)
        state.generator_captures = True
        self._listing.__enter__()

    def capture_end(self):
        self._listing.__exit__(None, None, None)
        for tensor, before in reversed(self._listing.overwritten):
            tensor.copy_(before)
        torch.cuda.set_rng_state(self._random)
        if self.host_syncs() != self._syncs:
            raise RuntimeError("operation failed due to a previous error during capture")
        _end_pool(None, self._pool)
        state.generator_captures = False

    def pool(self):
        return self._pool

    def replay(self):
        state.replays += 1
        for op, args, kwargs, results in self._listing.calls:
            pairs = zip(tree_leaves(results), tree_leaves(op(*args, **kwargs)), strict=True)
            for place, result in pairs:
                if torch.is_tensor(place) and place.is_cuda:
                    place.copy_(result)


def install(host_syncs):
    Graph.host_syncs = staticmethod(host_syncs)
    default = state.stream = Stream()
    vars(torch.cuda).update(
        Stream=Stream,
        CUDAGraph=Graph,
        graph_pool_handle=lambda: next(_pools),
        default_stream=lambda device=None: default,
        current_stream=lambda device=None: state.stream,
        set_stream=lambda stream: setattr(state, "stream", stream),
        is_current_stream_capturing=lambda: False,
    )
    torch.cuda.memory._cuda_endAllocateToPool = _end_pool
    torch._C._host_emptyCache = lambda: None
