"""Graphs, sessions and servers that the serving tests share."""

import contextlib
import hashlib
import subprocess
import sys

import torch
from devices import device_type
from torch import nn

import braidflow as flow
from braidflow._oneflow.proto import messages


class Predict(flow.nn.Graph):
    def __init__(self, model):
        super().__init__()
        self.model = model.eval()

    def build(self, *args, **kwargs):
        return self.model(*args, **kwargs)


def small_net():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 3))


def saved(model, path, *example, **options):
    graph = Predict(model) if isinstance(model, nn.Module) else flow.nn.Graph.trace(model)
    flow.saved_model.save(graph, path, example, name=options.pop("name", "net"), **options)
    return path


def launched(path, **options):
    tag = "gpu" if device_type() == "cuda" else "cpu"
    session = flow.serving.InferenceSession(flow.serving.SessionOption(tag))
    session.load_saved_model(path, **options)
    session.launch()
    return session


def answers(session, *inputs):
    """Run the session's one job on tensors, which come in the order of their sorted names."""
    arrays = {n: x.cpu().numpy() for n, x in zip(session.list_inputs(), inputs, strict=True)}
    return [torch.as_tensor(y) for y in session.run(*session.list_jobs(), **arrays)]


def message_of(directory):
    return messages.SavedModel.FromString((directory / "saved_model.pb").read_bytes())


def rewrite(directory, message):
    """Replace a model's message, and give it a valid checksum."""
    (directory / "saved_model.pb").write_bytes(data := message.SerializeToString())
    with (directory / "SHA256SUMS").open("a") as sums:
        sums.write(f"{hashlib.sha256(data).hexdigest()}  saved_model.pb\n")


@contextlib.contextmanager
def serving(directory, *options):
    """Give the process, with the `address` at which it listens and the `lines` that it printed."""
    command = [sys.executable, "-m", "braidflow", "serve", directory, "--port", "0", *options]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            server.lines = []
            while not (line := server.stdout.readline()).startswith("listening"):
                assert line, "the server has not started"
                server.lines.append(line.strip())
            server.address = line.strip().partition("http://")[2]
            yield server
        finally:
            server.kill()
