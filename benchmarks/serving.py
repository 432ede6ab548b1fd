"""Saved models at work: `python -m benchmarks.serving latency`, `load` or `large`.

`latency` times a session, eager PyTorch and onnxruntime in turns on pretrained models.
`load` sends a server many concurrent requests, checks every answer and watches its memory.
`large` sends it large JSON requests, and watches its memory, CPU time and health checks.
"""

import argparse
import contextlib
import http.client
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch

import braidflow as flow

MODELS = {
    "resnet-50": ("microsoft/resnet-50", "AutoModelForImageClassification"),
    "bert-base": ("google-bert/bert-base-uncased", "AutoModel"),
}
ALLOWED_GROWTH = 1.03


class Predict(flow.nn.Graph):
    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model = model.eval()

    def build(self, *args, **kwargs):
        return self.model(*args, **kwargs)


def batch_for(name: str, size: int) -> dict[str, torch.Tensor]:
    if name == "resnet-50":
        return {"pixel_values": torch.randn(size, 3, 224, 224)}
    ids = torch.randint(1000, 20000, (size, 64))
    return {"input_ids": ids, "attention_mask": torch.ones_like(ids)}


def race(name: str, sizes: list[int], rounds: int, home: Path) -> None:
    import onnxruntime
    import transformers

    model = getattr(transformers, MODELS[name][1]).from_pretrained(MODELS[name][0])
    flow.saved_model.save(Predict(model), home / name, batch_for(name, 2))
    session = flow.serving.InferenceSession(flow.serving.SessionOption("cpu"))
    session.load_saved_model(home / name)
    session.launch()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    # Its idle threads would otherwise spin during the others' turns.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    exported = flow.serving.export_onnx(home / name, home / f"{name}.onnx")
    runtime = onnxruntime.InferenceSession(exported, options, providers=["CPUExecutionProvider"])
    for size in sizes:
        tensors = batch_for(name, size)
        arrays = {key: tensor.numpy() for key, tensor in tensors.items()}
        calls = {
            "session": lambda arrays=arrays: session.run(name, **arrays),
            "eager": torch.inference_mode()(lambda tensors=tensors: model(**tensors)),
            "onnxruntime": lambda arrays=arrays: runtime.run(None, arrays),
        }
        order, seconds = list(calls), {key: [] for key in calls}
        for turn in range(rounds + 1):
            for key in order[turn % 3 :] + order[: turn % 3]:
                started = time.perf_counter()
                calls[key]()
                seconds[key].append(time.perf_counter() - started)
        eager = np.array(seconds["eager"][1:])  # The first turn warms up.
        ours, theirs = (np.median(seconds[key][1:] / eager) for key in ("session", "onnxruntime"))
        cells = name, size, f"{np.median(eager) * 1e3:.1f} ms", f"{ours:.2f}", f"{theirs:.2f}"
        print("|", " | ".join(map(str, cells)), "|", flush=True)


def resident_megabytes(pid: int) -> float:
    return int(subprocess.check_output(["ps", "-o", "rss=", "-p", str(pid)])) / 1024


def ask(address: str, rows: np.ndarray, expected: np.ndarray) -> list[tuple[str, float]]:
    """Send each row as one request, and return each verdict with its seconds."""
    connection, outcomes = http.client.HTTPConnection(address, timeout=60), []
    for row, wanted in zip(rows, expected, strict=True):
        tensor = {"name": "input", "datatype": "FP32", "shape": [1, len(row)], "data": row.tolist()}
        body, started = json.dumps({"inputs": [tensor]}).encode(), time.perf_counter()
        try:
            connection.request("POST", "/v2/models/net/infer", body)
            found = json.loads(connection.getresponse().read())["outputs"][0]["data"]
            verdict = "right" if np.allclose(found, wanted, atol=1e-5) else "wrong"
        except (OSError, KeyError, http.client.HTTPException):
            connection.close()
            verdict = "lost"
        outcomes.append((verdict, time.perf_counter() - started))
    connection.close()
    return outcomes


@contextlib.contextmanager
def serving(model: Path) -> Iterator[tuple[subprocess.Popen, str]]:
    command = [sys.executable, "-m", "braidflow", "serve", model, "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            line = next(line for line in server.stdout if "http://" in line)
            yield server, line.split("//")[1].strip()
        finally:
            server.terminate()


def status_of(address: str, path: str, body: bytes | None = None) -> int:
    with contextlib.closing(http.client.HTTPConnection(address)) as connection:
        connection.request("POST" if body else "GET", path, body)
        with connection.getresponse() as response:
            while response.read(1 << 20):
                pass
            return response.status


def usage(pid: int) -> tuple[float, float]:
    """Return a Linux process's peak memory in MB, and its CPU seconds."""
    peak = Path(f"/proc/{pid}/status").read_text().split("VmHWM:")[1].split()[0]
    ticks = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[11:13]
    return int(peak) * 1024 / 1e6, sum(map(int, ticks)) / os.sysconf("SC_CLK_TCK")


def large(clients: int, home: Path) -> None:
    """Each request has 38 MB of short numbers, and gets as many values back."""
    rows, width, path = 950, 10_000, "/v2/models/net/infer"
    flow.saved_model.save(Predict(torch.nn.ReLU()), home / "net", torch.ones(2, width))
    form = b'{"inputs":[{"name":"input","datatype":"FP32","shape":[%d,%d],"data":[%b0.1]}]}'
    small, body = (form % (n, width, b"0.1," * (n * width - 1)) for n in (1, rows))
    with serving(home / "net") as (server, address), ThreadPoolExecutor(clients) as pool:
        status_of(address, path, small)
        before, waits = usage(server.pid), []
        calls = [pool.submit(status_of, address, path, body) for _ in range(clients)]
        while not all(call.done() for call in calls):
            started = time.perf_counter()
            status_of(address, "/v2/health/ready")
            waits.append(time.perf_counter() - started)
            time.sleep(0.05)
        memory, seconds = np.subtract(usage(server.pid), before)
    print(f"{clients} of {len(body) / 1e6:.0f} MB:", *sorted(call.result() for call in calls))
    print(f"{memory:.0f} MB more at the peak, {seconds:.1f} s of CPU")
    print(f"the longest of {len(waits)} health checks took {max(waits) * 1e3:.0f} ms")


def load(clients: int, requests: int, home: Path) -> bool:
    model = torch.nn.Sequential(torch.nn.Linear(32, 256), torch.nn.GELU(), torch.nn.Linear(256, 10))
    flow.saved_model.save(Predict(model), home / "net", torch.ones(1, 32))
    rows = torch.randn(requests, 32)
    expected = model(rows).detach().numpy()
    outcomes, memory = [], []
    with serving(home / "net") as (server, address):
        started = time.perf_counter()
        with ThreadPoolExecutor(clients) as pool:
            for fifth in np.array_split(np.arange(requests), 5):
                shares = np.array_split(fifth, clients)
                calls = [pool.submit(ask, address, rows[s].numpy(), expected[s]) for s in shares]
                outcomes += [outcome for call in calls for outcome in call.result()]
                memory.append(resident_megabytes(server.pid))
        elapsed = time.perf_counter() - started
        connection = http.client.HTTPConnection(address)
        connection.request("GET", "/v2/models/net/stats")
        batches = json.load(connection.getresponse())["model_stats"][0]["execution_count"]
    verdicts, seconds = zip(*outcomes, strict=True)
    print(*(f"{verdicts.count(kind)} {kind}" for kind in ("right", "wrong", "lost")), sep=", ")
    print(f"{requests / elapsed:.0f} requests/s from {clients} clients, in {batches} batches")
    print(f"median {statistics.median(seconds) * 1e3:.0f} ms, slowest {max(seconds) * 1e3:.0f} ms")
    print("server memory after each fifth:", *(f"{each:.1f}" for each in memory), "MiB")
    return verdicts.count("right") == requests and memory[-1] <= ALLOWED_GROWTH * memory[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    tests = parser.add_subparsers(dest="test", required=True)
    latency, loaded = tests.add_parser("latency"), tests.add_parser("load")
    latency.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    latency.add_argument("--batches", nargs="+", type=int, default=[1, 8])
    latency.add_argument("--rounds", type=int, default=6)
    loaded.add_argument("--clients", type=int, default=64)
    loaded.add_argument("--requests", type=int, default=10_000)
    tests.add_parser("large").add_argument("--clients", type=int, default=1)
    arguments = parser.parse_args()
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as home:
        if arguments.test == "load":
            sys.exit(not load(arguments.clients, arguments.requests, Path(home)))
        if arguments.test == "large":
            return large(arguments.clients, Path(home))
        print("| model | batch | eager | session ÷ eager | onnxruntime ÷ eager |")
        print("| --- " * 5 + "|")
        for name in arguments.models:
            race(name, arguments.batches, arguments.rounds, Path(home))


if __name__ == "__main__":
    main()
