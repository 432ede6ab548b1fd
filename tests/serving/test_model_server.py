import asyncio
import gzip
import http.client
import json
import socket
import sys
import time

import numpy as np
import pytest
import torch
import tritonclient.http as triton
from hypothesis import given, settings
from hypothesis import strategies as st
from serving_helpers import saved, serving, small_net
from torch import nn
from torch.testing import assert_close
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

from braidflow._tools.cli.app import serve
from braidflow._tools.serving.batching import Batcher, rows_are_independent
from braidflow._tools.serving.model import Model
from braidflow._tools.serving.server import load_repository
from braidflow.errors import InferenceInputError, LaunchError

LIMIT = 100_000
ROW = {"name": "input", "datatype": "FP32", "shape": [1, 4], "data": [1, 2, 3, 4]}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    saved(nn.Tanh(), root / "net", torch.ones(2, 4))
    saved(small_net(), root / "net", torch.ones(2, 4))
    table = nn.Embedding.from_pretrained(torch.arange(10.0)[:, None])
    saved(table, root / "table", torch.zeros(2, dtype=torch.int64), name="table")
    saved(lambda input: input - input.mean(0), root / "mixing", torch.ones(2, 4), name="mixing")
    saved(lambda input: input.repeat(1, 2), root / "wide", torch.ones(2, 20), name="wide")
    return root


@pytest.fixture(scope="module")
def server(models):
    with serving(models, "--max-request-bytes", str(LIMIT)) as process:
        yield process


@pytest.fixture
def client(server):
    with triton.InferenceServerClient(server.address, concurrency=16) as connected:
        yield connected


def inputs(array, binary=True, name="input"):
    tensor = triton.InferInput(name, list(array.shape), np_to_triton_dtype(array.dtype))
    return [tensor.set_data_from_numpy(array, binary)]


def post(server, body, headers=None, model="net"):
    connection = http.client.HTTPConnection(server.address)
    body = json.dumps(body) if isinstance(body, dict) else body
    connection.request("POST", f"/v2/models/{model}/infer", body, headers or {})
    with connection.getresponse() as response:
        answer = response.status, json.loads(response.read())
    connection.close()
    return answer


def test_health_and_metadata(server, client):
    assert server.address.startswith("127.0.0.1:")
    assert "mixing version 1 runs each request alone" in server.lines
    assert "net version 2 joins requests up to 32 rows" in server.lines
    assert client.is_server_live() and client.is_server_ready()
    assert client.get_server_metadata()["extensions"] == ["binary_tensor_data"]
    assert client.is_model_ready("net", "1")
    assert not client.is_model_ready("net", "3") and not client.is_model_ready("other")
    metadata = client.get_model_metadata("net")
    assert metadata["versions"] == ["1", "2"]
    assert metadata["inputs"] == [{"name": "input", "datatype": "FP32", "shape": [-1, 4]}]
    assert metadata["outputs"] == [{"name": "output", "datatype": "FP32", "shape": [-1, 3]}]


@pytest.mark.parametrize("binary", [False, True])
@pytest.mark.parametrize("compression", [None, "gzip", "deflate"])
def test_inference_with_each_encoding_and_version(client, binary, compression):
    x, outputs = torch.randn(3, 4), [triton.InferRequestedOutput("output", binary)]
    for version, model in (("", small_net()), ("1", torch.tanh)):
        options = {"request_id": "<7>", "request_compression_algorithm": compression}
        result = client.infer("net", inputs(x.numpy(), binary), version, outputs, **options)
        assert_close(torch.tensor(result.as_numpy("output")), model(x))
        assert result.get_response()["id"] == "<7>"
        assert ("data" in result.get_output("output")) != binary


@pytest.mark.parametrize("binary", [False, True])
def test_a_client_sends_and_reads_numbers_that_json_lacks(client, binary):
    x = np.float32([[np.nan, np.inf, -np.inf, 0]])
    outputs = [triton.InferRequestedOutput("output", binary)]
    result = client.infer("net", inputs(x, binary=False), "1", outputs)
    np.testing.assert_array_equal(result.as_numpy("output"), np.tanh(x))


@pytest.mark.parametrize("binary", [False, True])
def test_a_large_answer_arrives_whole(client, binary):
    x, outputs = torch.randn(1000, 20), [triton.InferRequestedOutput("output", binary)]
    result = client.infer("wide", inputs(x.numpy()), outputs=outputs)
    assert_close(torch.tensor(result.as_numpy("output")), x.repeat(1, 2), rtol=0, atol=0)


def test_concurrent_requests_get_their_own_answers(client):
    rows = [np.float32([[n] * 4, [3 * n] * 4]) for n in range(32)]
    calls = [client.async_infer("mixing", inputs(x)) for x in rows]
    assert [call.get_result().as_numpy("output")[1, 0] for call in calls] == list(range(32))
    calls = [client.async_infer("table", inputs(np.int64([n % 11]))) for n in range(66)]
    for n, call in enumerate(calls):
        if n % 11 < 10:
            assert call.get_result().as_numpy("output").tolist() == [[n % 11]]
        else:
            with pytest.raises(InferenceServerException, match=r"400.*index out of range"):
                call.get_result()
    assert client.get_inference_statistics("table")["model_stats"][0]["inference_count"] == 66


def test_waiting_requests_share_a_batch_that_a_bad_one_does_not_fail(models):
    batcher = Batcher(Model.load(models / "table" / "1")[1], largest_batch=6)

    async def main(*requests):
        calls = [batcher.run({"input": np.int64(request)}) for request in requests]
        return await asyncio.gather(*calls, return_exceptions=True)

    first, bad, third, fourth = asyncio.run(main([1, 2], [99], [3, 4, 5], [6]))
    assert (batcher.requests, batcher.batches) == (4, 2) and isinstance(bad, InferenceInputError)
    assert [y[0].ravel().tolist() for y in (first, third, fourth)] == [[1, 2], [3, 4, 5], [6]]


def test_requests_of_one_length_share_a_batch(tmp_path):
    options = {"free_axes": {"x": {1: "length"}}, "sizes": {"length": 9}}
    saved(lambda x: x.softmax(1), tmp_path, torch.ones(2, 4), **options)
    batcher, tensors = load_repository(tmp_path, torch.device("cpu"), 32, False)["net"]["1"]
    assert [port["shape"] for port in (*tensors["inputs"], *tensors["outputs"])] == [[-1, -1]] * 2
    requests = [torch.randn(shape) for shape in [(1, 3), (2, 5), (2, 3), (1, 5)]]

    async def main():
        return await asyncio.gather(*(batcher.run({"x": x.numpy()}) for x in requests))

    assert_close(
        [torch.tensor(y) for (y,) in asyncio.run(main())], [x.softmax(1) for x in requests]
    )
    assert batcher.batches == 2


@pytest.mark.parametrize(
    ("independent", "program"),
    [
        (True, lambda x: (x + torch.ones(x.shape)).flatten(1).softmax(1)),
        (True, lambda x: torch.cat([torch.ones(1, 1, 2).expand(x.shape[0], 1, 2), x], 1)),
        (True, nn.TransformerEncoderLayer(2, 1, 4, batch_first=True)),
        (True, nn.Sequential(nn.Conv1d(2, 2, 1), nn.BatchNorm1d(2), nn.Flatten())),
        (False, lambda x: x.softmax(0)),
        (False, lambda x: x / x.shape[0]),
        (False, lambda x: x.flip(0)),
        (False, lambda x: x - x[0]),
        (False, lambda x: x[:, 0].tril()),
        (False, lambda x: x[:, 0].t()),
        (False, lambda x: x * torch.ones(x.shape[0]).sum()),
        (False, lambda x: x + torch.arange(x.shape[0])[:, None, None]),
        (False, lambda x: x.transpose(0, 1).reshape(x.shape)),
        (False, lambda x: x + 1 if x.shape[0] == 1 else x),
        (False, lambda x: x + 1 if x.shape[0] > 20 else x),
        (False, lambda x: x * torch.ones(x.shape[0] // 8 + 1).sum()),
        (False, lambda x: torch.cat([x[:8], x[8:] * 2])),
    ],
)
def test_only_models_whose_rows_are_independent_are_batched(independent, program, tmp_path):
    model = Model.load(saved(program, tmp_path, torch.ones(2, 2, 2)) / "1")[1]
    assert rows_are_independent(model) == independent


@pytest.mark.parametrize(
    ("change", "fault"),
    [
        ({"name": "x"}, "takes the inputs ['input'], not ['x']"),
        ({"shape": [2, 2]}, "must be float32[batch, 4], not float32[2, 2]"),
        ({"datatype": "INT64"}, "must be float32[batch, 4], not int64[1, 4]"),
        ({"datatype": "BYTES"}, "must be one of"),
        ({"shape": [1 << 40, 4]}, "values, not 4"),
        ({"shape": [-1, -4]}, "ints from 0"),
        ({"data": [1, 2, "3", None]}, "must all be FP32"),
        ({"data": [1, 2, 3, 1e99]}, "too large for FP32"),
        ({"parameters": {"binary_data_size": 16}}, "needs 16 bytes"),
        ({"parameters": {"shared_memory_region": "a"}}, "not supported"),
    ],
)
def test_a_bad_tensor_is_told_what_is_expected(server, change, fault):
    status, answer = post(server, {"inputs": [ROW | change]})
    assert status == 400 and fault in answer["error"]


def test_bad_and_large_bodies_are_refused(server):
    assert post(server, b"[" * 50_000)[0] == post(server, b"\xff")[0] == 400
    assert post(server, {"inputs": [ROW]}, {"Inference-Header-Content-Length": "-1"})[0] == 400
    assert post(server, {"inputs": [ROW], "outputs": [{"name": "y"}]})[0] == 400
    assert post(server, {"inputs": [ROW]}, model="other")[0] == 404
    assert post(server, None, {"Content-Length": str(LIMIT + 1)})[0] == 413
    assert post(server, iter([b" " * (LIMIT + 1)]))[0] == 413
    assert post(server, gzip.compress(b" " * 50 * LIMIT), {"Content-Encoding": "gzip"})[0] == 413
    zipped = gzip.compress(json.dumps({"inputs": [ROW]}).encode())
    for damaged in (zipped[:-4], zipped + b"{}"):
        assert post(server, damaged, {"Content-Encoding": "gzip"})[0] == 400
    assert post(server, b" " * 100 * LIMIT, {"Connection": "close"})[0] == 413
    assert post(server, {"inputs": [ROW | {"data": [[1, 2, 3, 4]]}]})[0] == 200


JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=3),
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(st.sampled_from([*ROW]), inner),
    max_leaves=6,
)


@settings(max_examples=100)
@given(key=st.sampled_from([*ROW, "parameters", "inputs", "outputs", "id"]), value=JSON)
def test_no_json_makes_the_server_fail(server, key, value):
    status, answer = post(server, {"inputs": [ROW | {key: value}], key: value})
    assert (status, "error" in answer) in ((200, False), (400, True))


def test_the_queue_is_bounded_and_sigterm_drains_it(models):
    body = json.dumps({"inputs": [ROW]}).encode()
    with serving(models / "mixing", "--max-queue", "1") as server:
        host, port = server.address.split(":")
        with socket.create_connection((host, port)) as slow:
            head = f"Host: {host}\r\nContent-Length: {len(body)}\r\nExpect: 100-continue"
            slow.sendall(f"POST /v2/models/mixing/infer HTTP/1.1\r\n{head}\r\n\r\n".encode())
            assert b"100 Continue" in slow.recv(1000)
            assert post(server, body, model="mixing")[0] == 503
            server.terminate()
            with pytest.raises(ConnectionError):
                while True:
                    socket.create_connection((host, port)).close()
                    time.sleep(0.05)
            slow.sendall(body)
            assert b'"data":[0.0,0.0,0.0,0.0]' in slow.makefile("rb").read()
        assert server.wait() == 0


def test_a_server_that_cannot_start_says_why(models, tmp_path, monkeypatch):
    with pytest.raises(LaunchError, match="holds no saved model"):
        serve(tmp_path)
    with (
        socket.create_server(("127.0.0.1", 0)) as taken,
        pytest.raises(LaunchError, match="listen"),
    ):
        serve(models / "table", port=taken.getsockname()[1])
    monkeypatch.setitem(sys.modules, "uvicorn", None)
    with pytest.raises(ImportError, match=r"braidflow\[serve\].* pip install .*'uvicorn>="):
        serve(models)
