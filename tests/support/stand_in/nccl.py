"""The stand-in's `ProcessGroupNCCL`."""

import torch
import torch.distributed as dist

log = []
"""(kind, group size, bytes sent to each member) of each NCCL call, for tests to read."""
_DTYPES = {torch.int8, torch.uint8, torch.bool, torch.int32, torch.int64}
_DTYPES |= {torch.float16, torch.bfloat16, torch.float32, torch.float64}


class Nccl:
    """ProcessGroupNCCL's contract, on gloo. It is as strict as NCCL may ever be.

    A call blocks until all members have made the same one. Results are junk until `wait`, and
    what is sent must not change until then. Members meet at the first call, not when it is made.
    """

    class Options:
        pass

    closed = 0

    def __init__(self, store, rank, size, options):
        self._store, self._rank, self._size, self._options, self._gloo = (
            store,
            rank,
            size,
            options,
            None,
        )

    def shutdown(self):
        Nccl.closed += 1

    def _meet(self, what, tensors):
        assert all(t.is_cuda and t.is_contiguous() for t in tensors), (
            "Tensors must be CUDA and dense"
        )
        assert len({t.device for t in tensors}) == 1, "Tensors must be on the same device"
        if self._gloo is None:
            options = dist.ProcessGroupGloo._Options()
            options._devices = [dist.ProcessGroupGloo.create_device(hostname="127.0.0.1")]
            self._gloo = dist.ProcessGroupGloo(self._store, self._rank, self._size, options)
        own = torch.tensor(
            [tensors[0].device.index, *what] + [0] * (2 * self._size + 3 - len(what)), device="cpu"
        )
        told = [torch.empty_like(own) for _ in range(self._size)]
        self._gloo.allgather([told], [own]).wait()
        told = [each.tolist() for each in told]
        assert len({each[0] for each in told}) == self._size, "Duplicate GPU detected"
        assert len({each[1] for each in told}) == 1, "NCCL would hang: the members' calls differ"
        return [each[2:] for each in told]

    def allreduce(self, tensors, op):
        with torch._C.DisableTorchFunction(), torch.no_grad():
            (tensor,) = tensors
            assert tensor.dtype in _DTYPES, (
                f"Input tensor data type is not supported for NCCL: {tensor.dtype}"
            )
            told = self._meet([1, tensor.numel(), tensor.itemsize], tensors)
            assert all(each == told[0] for each in told), "NCCL would hang or corrupt: sizes differ"
            log.append(("all_reduce", self._size, tensor.nbytes))
            total = _host(tensor)
            self._gloo.allreduce([total], op).wait()
            return _Work([tensor], [total], [])

    def alltoall(self, outputs, inputs):
        with torch._C.DisableTorchFunction(), torch.no_grad():
            sizes = [t.nbytes for t in (*inputs, *outputs)]
            told = self._meet([2, *sizes], [*outputs, *inputs])
            arriving = [each[self._rank] for each in told]
            assert arriving == sizes[self._size :], "NCCL would hang or corrupt: sizes differ"
            log.append(("all_to_all", self._size, sizes[: self._size]))
            sent, got = (
                [_host(t) for t in inputs],
                torch.empty(sum(arriving), dtype=torch.uint8, device="cpu"),
            )
            self._gloo.alltoall_base(got, torch.cat(sent), arriving, sizes[: self._size]).wait()
            return _Work(outputs, got.split(arriving), list(zip(inputs, sent, strict=True)))


def _host(tensor):
    return tensor.detach().to("cpu", non_blocking=True)


class _Work:
    def __init__(self, outputs, values, sent):
        self._outputs, self._values, self._sent = [t.data for t in outputs], values, sent
        for tensor in self._outputs:
            tensor.view(-1).view(torch.uint8).fill_(255)

    def wait(self):
        with torch._C.DisableTorchFunction(), torch.no_grad():
            assert all(_host(now).equal(then) for now, then in self._sent), (
                "written while it was sent"
            )
            for tensor, value in zip(self._outputs, self._values, strict=True):
                tensor.copy_(value, non_blocking=True)
