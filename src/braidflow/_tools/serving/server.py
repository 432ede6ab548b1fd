"""The model server: load a folder of saved models, and answer the Open Inference Protocol."""

from __future__ import annotations

import asyncio
import concurrent.futures
import functools
import itertools
import json
import logging
import signal
import socket
import sys
from collections.abc import Awaitable, Callable, Iterable, Mapping
from importlib import metadata
from pathlib import Path
from typing import NamedTuple, TypeVar

import torch
import uvicorn
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from braidflow._base.errors import InferenceInputError, SavedModelError
from braidflow._tools.serving import failures, files, protocol
from braidflow._tools.serving.batching import Batcher, rows_are_independent
from braidflow._tools.serving.model import Model
from braidflow._tools.serving.protocol import tensor_metadata
from braidflow._tools.serving.traffic import Exchange, Limits, Traffic, busy

_T = TypeVar("_T")
_log = logging.getLogger("uvicorn.error")
_JSON_LENGTH = "Inference-Header-Content-Length"
_MAX_ERROR_CHARACTERS = 2000
# For fewer bytes, going to a thread and back takes longer than the work.
_WORTH_A_THREAD = 1 << 16


class Served(NamedTuple):
    batcher: Batcher
    tensors: dict[str, object]
    """The inputs and outputs, as the protocol's metadata lists them."""


Repository = dict[str, dict[str, Served]]
"""By name and then by version, with the latest last."""


def load_repository(
    root: Path,
    device: torch.device,
    largest_batch: int,
    assume_independent_rows: bool,
    fused: bool = False,
) -> Repository:
    """`root` holds one model's versions, or a directory for each model."""
    if not root.is_dir():
        raise SavedModelError(f"{root} is not a directory")
    homes = [root] if files.versions(root) else sorted(filter(files.versions, root.iterdir()))
    if not homes:
        raise files.no_model_in(root)
    repository: Repository = {}
    for home in homes:
        loaded = {str(n): Model.load(home / str(n), device, fused) for n in files.versions(home)}
        name = list(loaded.values())[-1][0]
        if name in repository or not name or "/" in name or not name.isprintable():
            raise SavedModelError(f"the name {name!r} of {home} is repeated, or unfit for a URL")
        repository[name] = {}
        for version, (_, model) in loaded.items():
            batches = model.batched and (assume_independent_rows or rows_are_independent(model))
            batcher = Batcher(model, largest_batch if batches else 1)
            repository[name][version] = Served(batcher, _tensors(model))
    return repository


def _tensors(model: Model) -> dict[str, object]:
    outputs = model.outputs(model.default_sizes)
    for other in map(model.outputs, model.some_sizes()):
        for name, port in outputs.items():
            if len(port.shape) == len(shape := other[name].shape):
                sizes = (a if a == b else -1 for a, b in zip(port.shape, shape, strict=True))
                outputs[name] = port._replace(shape=tuple(sizes))
    return {"inputs": tensor_metadata(model.inputs), "outputs": tensor_metadata(outputs)}


def application(repository: Repository, limits: Limits) -> Starlette:
    api = _Api(repository, limits)
    routes = [Route("/v2", _server_metadata)]
    routes += [Route(f"/v2/health/{state}", api.health(state)) for state in ("live", "ready")]
    for model in ("/v2/models/{name}", "/v2/models/{name}/versions/{version}"):
        routes += [
            Route(model, api.metadata),
            Route(f"{model}/ready", api.ready),
            Route(f"{model}/stats", api.statistics),
            Route(f"{model}/infer", api, methods=["POST"]),
        ]
    return Starlette(routes=routes, exception_handlers={HTTPException: _handle, Exception: _handle})


def serve(repository: Repository, listener: socket.socket, limits: Limits) -> None:
    """Answer until SIGTERM or SIGINT, and then finish the requests that have begun."""
    config = uvicorn.Config(
        application(repository, limits),
        log_level="warning",
        lifespan="off",
        timeout_graceful_shutdown=limits.seconds,
        timeout_keep_alive=75,  # Longer than the 60 s for which load balancers reuse a connection.
    )
    server = uvicorn.Server(config)
    # uvicorn raises the signal again once it has drained, which must not count as a failure.
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: setattr(server, "should_exit", True))
    host, port = listener.getsockname()[:2]
    print(f"listening on http://{f'[{host}]' if ':' in host else host}:{port}", flush=True)
    server.run([listener])


class _Api:
    """The endpoints. That of inference is the object itself, as an ASGI application."""

    def __init__(self, repository: Repository, limits: Limits) -> None:
        self._repository, self._limits = repository, limits
        self._traffic = Traffic(limits)
        self._batchers = [s.batcher for versions in repository.values() for s in versions.values()]
        # More threads would only take the interpreter from the event loop, and memory.
        self._coder = concurrent.futures.ThreadPoolExecutor(1, "braidflow-json")

    def health(self, state: str) -> Callable[[Request], Awaitable[Response]]:
        async def answer(request: Request) -> Response:
            return self._state({}, state)  # Every model is loaded before the first request is read.

        return answer

    async def metadata(self, request: Request) -> Response:
        name, _, served = self._find(request)
        about = {"name": name, "versions": list(self._repository[name]), "platform": "braidflow"}
        return _json(about | served.tensors)

    async def ready(self, request: Request) -> Response:
        return self._state({"name": self._find(request)[0]}, "ready")

    async def statistics(self, request: Request) -> Response:
        name, version, (batcher, _) = self._find(request)
        counts = {"inference_count": batcher.requests, "execution_count": batcher.batches}
        return _json({"model_stats": [{"name": name, "version": version, **counts}]})

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        exchange = Exchange(Request(scope, receive), send, self._traffic)
        if (refusal := await self._answer(exchange)) is not None:
            await exchange.refuse(refusal)

    async def _answer(self, exchange: Exchange) -> Response | None:
        """Send the model's answer, or else return the error to send."""
        try:
            with exchange:
                await exchange.answer(*await self._infer(exchange))
                return None
        except Exception as error:
            if exchange.is_answered:
                raise
            return _error(self._refusal(error))

    async def _infer(self, exchange: Exchange) -> tuple[dict[str, str], Iterable[bytes]]:
        """Return the answer's headers, and the parts of its body."""
        name, version, (batcher, _) = self._find(exchange.request)
        if fault := self._fault():
            raise HTTPException(503, fault)
        inference = await self._decoded(exchange, batcher.model)
        id_bytes = sys.getsizeof(inference.id)
        exchange.hold(id_bytes + sum(x.nbytes for x in inference.arrays.values()))
        try:
            outputs = await batcher.run(inference.arrays)
        except Exception:
            inference.arrays.clear()  # The error refers to them until the next garbage collection.
            raise
        inference.arrays.clear()
        exchange.hold(size := id_bytes + sum(y.nbytes for y in outputs))
        results = dict(zip(batcher.model.output_names, outputs, strict=True))
        heading: dict[str, object] = {"model_name": name, "model_version": version}
        text = functools.partial(protocol.json_parts, heading, inference, results)
        binary = [results[key] for key, is_binary in inference.outputs.items() if is_binary]
        headers = {"content-type": "application/octet-stream" if binary else "application/json"}
        if size >= _WORTH_A_THREAD and not binary:
            return headers, text()
        parts: Iterable[bytes]
        if size < _WORTH_A_THREAD:
            length = len(whole := b"".join(text()))
            parts = [b"".join([whole, *protocol.binary_parts(binary)])]
        else:
            length = await self._off_loop(lambda: sum(map(len, text())))
            parts = itertools.chain(text(), protocol.binary_parts(binary))
        headers["content-length"] = str(length + sum(y.nbytes for y in binary))
        return headers | ({_JSON_LENGTH.lower(): str(length)} if binary else {}), parts

    async def _decoded(self, exchange: Exchange, model: Model) -> protocol.Inference:
        body = await exchange.body()
        if (length := exchange.length(_JSON_LENGTH, len(body))) > len(body):
            raise InferenceInputError(f"{_JSON_LENGTH} is more than the body's length")
        if len(body) < _WORTH_A_THREAD:
            return protocol.decode(body, length, model)
        return await self._off_loop(protocol.decode, body, length, model)

    async def _off_loop(self, function: Callable[..., _T], *args: object) -> _T:
        return await asyncio.get_running_loop().run_in_executor(self._coder, function, *args)

    def _refusal(self, error: Exception) -> Exception:
        if isinstance(error, HTTPException):
            return error
        if failures.is_about_values(error):
            return HTTPException(400, str(error))
        _log.error("a request has failed", exc_info=error)
        if fault := self._fault():
            return HTTPException(503, fault)
        if failures.is_out_of_memory(error):
            return busy("the server is out of memory: try again, or send fewer rows")
        return error

    def _fault(self) -> str | None:
        """All models share one device, and so its failure."""
        for batcher in self._batchers:
            if batcher.fault is not None:
                return f"the device has failed, and the server needs a restart: {batcher.fault}"
        return None

    def _state(self, about: dict[str, object], state: str) -> Response:
        if fault := self._fault():
            return _json(about | {state: False, "error": fault}, 503)
        return _json(about | {state: True})

    def _find(self, request: Request) -> tuple[str, str, Served]:
        if (versions := self._repository.get(name := request.path_params["name"])) is None:
            raise HTTPException(404, f"the models are {list(self._repository)}, not {name!r}")
        if (
            version := request.path_params.get("version", next(reversed(versions)))
        ) not in versions:
            raise HTTPException(404, f"{name} has the versions {list(versions)}, not {version!r}")
        return name, version, versions[version]


async def _server_metadata(request: Request) -> Response:
    version = metadata.version("braidflow")
    return _json({"name": "braidflow", "version": version, "extensions": ["binary_tensor_data"]})


async def _handle(request: Request, error: Exception) -> Response:
    return _error(error)


def _error(error: Exception) -> Response:
    if not isinstance(error, HTTPException):
        return _json({"error": "the server failed; its log has the cause"}, 500)
    return _json({"error": error.detail[:_MAX_ERROR_CHARACTERS]}, error.status_code, error.headers)


def _json(content: object, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(json.dumps(content), status, headers, "application/json")
