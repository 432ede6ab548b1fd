"""The stand-in's `ProcessGroupNCCL`."""

import os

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

    def __init__(self, store, rank, size, options):
        self._store, self._rank, self._size = store, rank, size
        self._gloo, self._is_closed = None, False

    def shutdown(self):
        self._is_closed = True
        log.append(("shutdown", self._size, 0))

    def abort(self):
        self._is_closed = True
        log.append(("abort", self._size, 0))

    def __del__(self):
        if not self._is_closed:
            os.write(2, b"WARNING: destroy_process_group() was not called before program exit\n")

    def _meet(self, what, tensors):
        assert not self._is_closed, "NCCL communicator was aborted"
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

    def _allgather_base(self, output, part):
        with torch._C.DisableTorchFunction(), torch.no_grad():
            self._meet_for_ring(3, "all_gather", output, part)
            sent, got = _host(part), torch.empty_like(output, device="cpu")
            self._gloo._allgather_base(got, sent).wait()
            rows, values = (list(each.view(self._size, -1)) for each in (output, got))
            if part.data_ptr() == rows[self._rank].data_ptr():  # NCCL's in-place form.
                del rows[self._rank], values[self._rank]
            return _Work(rows, values, [(part, sent)])

    def _reduce_scatter_base(self, output, terms):
        with torch._C.DisableTorchFunction(), torch.no_grad():
            assert terms.dtype in _DTYPES, f"data type is not supported for NCCL: {terms.dtype}"
            self._meet_for_ring(4, "reduce_scatter", terms, output)
            sent, got = _host(terms), torch.empty_like(output, device="cpu")
            self._gloo._reduce_scatter_base(got, sent).wait()
            return _Work([output], [got], [(terms, sent)])

    def _meet_for_ring(self, number, kind, whole, part):
        assert whole.dtype == part.dtype, "output tensor must have the same type as input tensor"
        assert whole.numel() == self._size * part.numel(), "sizes must differ by the world's size"
        told = self._meet([number, part.numel(), part.itemsize], [whole, part])
        assert all(each == told[0] for each in told), "NCCL would hang or corrupt: sizes differ"
        log.append((kind, self._size, part.nbytes))

    def send(self, tensors, peer, tag):
        with torch._C.DisableTorchFunction(), torch.no_grad():
            (tensor,) = tensors
            self._meet_in_pair("send", self._rank, tensor)
            self._gloo.send([sent := _host(tensor)], peer, 0).wait()
            return _Work([], [], [(tensor, sent)])

    def recv(self, tensors, peer, tag):
        with torch._C.DisableTorchFunction(), torch.no_grad():
            (tensor,) = tensors
            self._meet_in_pair("recv", peer, tensor)
            self._gloo.recv([got := torch.empty_like(tensor, device="cpu")], peer, 0).wait()
            return _Work([tensor], [got], [])

    def _meet_in_pair(self, kind, sender, tensor):
        assert self._size == 2, "the stand-in sends point to point only in groups of two"
        told = self._meet([5, sender, tensor.nbytes], [tensor])
        assert told[0] == told[1], "NCCL would hang or corrupt: a send meets no such receive"
        log.append((kind, self._size, tensor.nbytes))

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


def _bits(tensor):
    return tensor.view(-1).view(torch.uint8)  # Padding may hold a NaN, which equals nothing.


class _Work:
    def __init__(self, outputs, values, sent):
        self._outputs, self._values, self._sent = [t.data for t in outputs], values, sent
        for tensor in self._outputs:
            tensor.view(-1).view(torch.uint8).fill_(255)

    def wait(self):
        with torch._C.DisableTorchFunction(), torch.no_grad():
            assert all(_bits(_host(now)).equal(_bits(then)) for now, then in self._sent), (
                "written while it was sent"
            )
            for tensor, value in zip(self._outputs, self._values, strict=True):
                tensor.copy_(value, non_blocking=True)
