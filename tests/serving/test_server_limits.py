"""The server's application in this process, with clients and devices that misbehave."""

import asyncio
import gc
import gzip
import json
import tracemalloc

import pytest
import torch
from serving_helpers import saved

from braidflow._tools.serving import failures, tensor_json
from braidflow._tools.serving.model import Model
from braidflow._tools.serving.server import Limits, application, load_repository

INFER, WIDTH = "/v2/models/net/infer", 1000


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return saved(lambda x: x + 1, tmp_path_factory.mktemp("net"), torch.ones(2, WIDTH))


def app_of(folder, seconds=60):
    limits = Limits(8, 4_000_000, seconds, bytes_in_flight=500_000)
    return application(load_repository(folder, torch.device("cpu"), 32, False), limits)


def rows(count):
    tensor = {"name": "x", "datatype": "FP32", "shape": [count, WIDTH]}
    return json.dumps({"inputs": [tensor | {"data": [0.5] * (count * WIDTH)}]}).encode()


class Call:
    """A client that may stop sending before the body's end, or stop reading."""

    def __init__(self, app, path, body=None, headers=(), ends=True, reads=True):
        self.incoming, self.reads = asyncio.Queue(), reads
        self.started, self.parts = asyncio.Event(), []
        self.incoming.put_nowait({"type": "http.request", "body": body, "more_body": not ends})
        method = "GET" if body is None else "POST"
        scope = {"type": "http", "method": method, "path": path, "headers": list(headers)}
        self.task = asyncio.create_task(app(scope, self.incoming.get, self.send))

    async def send(self, message):
        if "status" in message:
            self.status, self.headers = message["status"], dict(message["headers"])
            self.started.set()
        elif self.reads:
            self.parts.append(message["body"])
        else:
            await asyncio.Future()

    async def answer(self):
        await self.task
        return self.status, json.loads(b"".join(self.parts))


async def status(*args, **options):
    return (await Call(*args, **options).answer())[0]


def test_bytes_count_from_their_arrival_until_their_client_leaves(folder):
    async def main(app):
        liar = Call(app, INFER, b"", [(b"content-length", b"4000000")], ends=False)
        slow = Call(app, INFER, b" " * 400_000, ends=False)
        assert await status(app, INFER, rows(20)) == 200
        refused = Call(app, INFER, rows(60))
        assert "500000 bytes at most" in (await refused.answer())[1]["error"]
        assert (refused.status, refused.headers[b"retry-after"]) == (503, b"1")
        zipped = gzip.compress(rows(60)), [(b"content-encoding", b"gzip")]
        assert await status(app, INFER, *zipped) == 503
        slow.incoming.put_nowait({"type": "http.request", "body": b" " * 10**6, "more_body": True})
        assert await status(app, INFER, rows(1)) == 200
        for call in (slow, liar):
            call.incoming.put_nowait({"type": "http.disconnect"})
            await call.task
        assert await status(app, INFER, *zipped) == await status(app, INFER, rows(200)) == 200

    asyncio.run(main(app_of(folder)))


def test_clients_that_stall_are_dropped(folder):
    async def main(app):
        deaf = Call(app, INFER, rows(200), reads=False)
        await deaf.started.wait()
        assert await status(app, INFER, rows(20)) == 503
        assert await status(app, INFER, b"{", ends=False) == 408
        await deaf.task
        assert await status(app, INFER, rows(20)) == 200

    asyncio.run(main(app_of(folder, seconds=0.3)))


def test_a_large_request_takes_little_memory_and_a_refused_one_keeps_none(folder, monkeypatch):
    monkeypatch.setattr(tensor_json, "PIECE_BYTES", 2000)
    monkeypatch.setattr(tensor_json, "PIECE_VALUES", 500)
    body = rows(40)

    async def main(app):
        await status(app, INFER, body)
        gc.disable()
        tracemalloc.start()
        try:
            await Call(app, INFER, body).task
            assert tracemalloc.get_traced_memory()[1] < 3 * len(body)
            monkeypatch.setattr(Model, "run", lambda *_: torch.ones(1, dtype=torch.int64) % 0)
            for wrong in (body.replace(b"0.5]", b"null]"), body):
                before = tracemalloc.get_traced_memory()[0]
                assert await status(app, INFER, wrong) == 400
                async with asyncio.timeout(5):  # The parser's thread lets go a moment later.
                    while tracemalloc.get_traced_memory()[0] - before > len(body) / 2:
                        await asyncio.sleep(0.01)
        finally:
            tracemalloc.stop()
            gc.enable()

    asyncio.run(main(app_of(folder)))


@pytest.mark.parametrize(
    ("error", "expected", "later"),
    [
        (torch.AcceleratorError("CUDA error: device-side assert triggered"), 503, 503),
        (RuntimeError("CUDA error: an illegal memory access was encountered"), 503, 503),
        (torch.OutOfMemoryError("CUDA out of memory"), 503, 200),
        (RuntimeError("DefaultCPUAllocator: can't allocate memory"), 503, 200),
        (MemoryError(), 503, 200),
        (RuntimeError("cuDNN error: CUDNN_STATUS_NOT_SUPPORTED"), 500, 200),
        (torch.linalg.LinAlgError("the input matrix is singular"), 400, 200),
        (RuntimeError("ZeroDivisionError"), 400, 200),
    ],
)
def test_a_failure_is_put_down_to_its_cause(folder, monkeypatch, error, expected, later):
    def fail(*_):
        raise error

    async def main(app):
        with monkeypatch.context() as patch:
            patch.setattr(Model, "run", fail)
            together = await asyncio.gather(*(status(app, INFER, rows(1)) for _ in range(3)))
        assert together == [expected] * 3
        assert await status(app, INFER, rows(1)) == later
        for path in ("/v2/health/live", "/v2/health/ready", "/v2/models/net/ready"):
            code, answer = await Call(app, path).answer()
            assert (code, answer[path.rpartition("/")[2]]) == (later, later == 200)

    asyncio.run(main(app_of(folder)))


def test_an_unknown_error_is_lasting_if_the_device_fails_again(monkeypatch):
    def broken(device):
        raise RuntimeError("CUDA error: unknown error\nCompile with...")

    error, gpu = RuntimeError("CUBLAS_STATUS_EXECUTION_FAILED"), torch.device("cuda", 0)
    monkeypatch.setattr(torch.cuda, "synchronize", lambda device: None)
    assert failures.device_fault(error, gpu) is None
    monkeypatch.setattr(torch.cuda, "synchronize", broken)
    assert failures.device_fault(error, gpu) == "CUDA error: unknown error"
