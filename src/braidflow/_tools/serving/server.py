"""The model server: load a folder of saved models, and answer the Open Inference Protocol."""

from __future__ import annotations

import asyncio
import json
import signal
import socket
import zlib
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import NamedTuple, TypeVar

import torch
import uvicorn
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route

from braidflow._base.errors import InferenceInputError, SavedModelError
from braidflow._tools.serving import files, protocol
from braidflow._tools.serving.batching import Batcher, rows_are_independent
from braidflow._tools.serving.model import Model
from braidflow._tools.serving.protocol import tensor_metadata

_T = TypeVar("_T")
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


@dataclass(frozen=True)
class Limits:
    queue: int
    request_bytes: int
    seconds: int
    """For a request's body to arrive, and for the requests in progress to end after SIGTERM."""


def application(repository: Repository, limits: Limits) -> Starlette:
    api = _Api(repository, limits)
    routes = [Route("/v2", _server_metadata)]
    routes += [Route(f"/v2/health/{state}", _health(state)) for state in ("live", "ready")]
    for model in ("/v2/models/{name}", "/v2/models/{name}/versions/{version}"):
        routes += [
            Route(model, api.metadata),
            Route(f"{model}/ready", api.ready),
            Route(f"{model}/stats", api.statistics),
            Route(f"{model}/infer", api.infer, methods=["POST"]),
        ]
    return Starlette(routes=routes, exception_handlers={HTTPException: _error, Exception: _error})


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
    def __init__(self, repository: Repository, limits: Limits) -> None:
        self._repository, self._limits = repository, limits
        self._admitted = 0

    async def metadata(self, request: Request) -> Response:
        name, _, served = self._find(request)
        about = {"name": name, "versions": list(self._repository[name]), "platform": "braidflow"}
        return _json(about | served.tensors)

    async def ready(self, request: Request) -> Response:
        return _json({"name": self._find(request)[0], "ready": True})

    async def statistics(self, request: Request) -> Response:
        name, version, (batcher, _) = self._find(request)
        counts = {"inference_count": batcher.requests, "execution_count": batcher.batches}
        return _json({"model_stats": [{"name": name, "version": version, **counts}]})

    async def infer(self, request: Request) -> Response:
        name, version, (batcher, _) = self._find(request)
        # Counted before the body is read, so that the two limits together bound the memory.
        if self._admitted >= self._limits.queue:
            full = f"the queue is full, with {self._limits.queue} requests"
            raise HTTPException(503, full, {"Retry-After": "1"})
        self._admitted += 1
        try:
            body, model = await self._body(request), batcher.model
            length = _length(request, _JSON_LENGTH, len(body))
            if length > len(body):
                raise InferenceInputError(f"{_JSON_LENGTH} is more than the body's length")
            inference = await _off_loop_if_large(len(body), protocol.decode, body, length, model)
            outputs = await batcher.run(inference.arrays)
        except ClientDisconnect:
            raise HTTPException(400, "the request is cut short") from None
        except (InferenceInputError, IndexError, RuntimeError) as error:
            # The model has been checked, so a kernel can only object to the request's values.
            raise HTTPException(400, str(error)) from None
        finally:
            self._admitted -= 1
        results = dict(zip(model.output_names, outputs, strict=True))
        heading = {"model_name": name, "model_version": version}
        size = sum(y.nbytes for y in outputs)
        content, json_length = await _off_loop_if_large(
            size, protocol.encode, heading, inference, results
        )
        if json_length is None:
            return Response(content, media_type="application/json")
        return Response(content, 200, {_JSON_LENGTH: str(json_length)}, "application/octet-stream")

    async def _body(self, request: Request) -> bytes:
        limit, body = self._limits.request_bytes, bytearray()
        too_large = HTTPException(413, f"a request may have {limit} bytes at most")
        if _length(request, "Content-Length", 0) > limit:
            raise too_large
        try:
            async with asyncio.timeout(self._limits.seconds):
                async for chunk in request.stream():
                    body += chunk
                    if len(body) > limit:
                        raise too_large
        except TimeoutError:
            raise HTTPException(408, f"the body took over {self._limits.seconds} s") from None
        if (encoding := request.headers.get("Content-Encoding", "identity")) == "identity":
            return bytes(body)
        if encoding not in ("gzip", "deflate"):
            raise HTTPException(415, "Content-Encoding must be gzip or deflate")
        try:
            inflate = zlib.decompressobj(zlib.MAX_WBITS | 32).decompress
            inflated = await asyncio.to_thread(inflate, body, limit + 1)
        except zlib.error as error:
            raise HTTPException(400, f"the body is not valid {encoding}: {error}") from None
        if len(inflated) > limit:
            raise too_large
        return inflated

    def _find(self, request: Request) -> tuple[str, str, Served]:
        if (versions := self._repository.get(name := request.path_params["name"])) is None:
            raise HTTPException(404, f"the models are {list(self._repository)}, not {name!r}")
        if (
            version := request.path_params.get("version", next(reversed(versions)))
        ) not in versions:
            raise HTTPException(404, f"{name} has the versions {list(versions)}, not {version!r}")
        return name, version, versions[version]


async def _off_loop_if_large(size: int, function: Callable[..., _T], *args: object) -> _T:
    """Call the function in a thread if it has many bytes to go through, and else here."""
    return function(*args) if size < _WORTH_A_THREAD else await asyncio.to_thread(function, *args)


def _length(request: Request, header: str, default: int) -> int:
    if (text := request.headers.get(header)) is None:
        return default
    if not (text.isascii() and text.isdigit() and len(text) < 19):
        raise InferenceInputError(f"{header} must be a number of bytes")
    return int(text)


async def _server_metadata(request: Request) -> Response:
    version = metadata.version("braidflow")
    return _json({"name": "braidflow", "version": version, "extensions": ["binary_tensor_data"]})


def _health(state: str) -> Callable[[Request], Awaitable[Response]]:
    async def answer(request: Request) -> Response:
        return _json({state: True})  # Every model is loaded before the first request is read.

    return answer


async def _error(request: Request, error: Exception) -> Response:
    if not isinstance(error, HTTPException):
        return _json({"error": "the server failed; its log has the cause"}, 500)
    return _json({"error": error.detail[:_MAX_ERROR_CHARACTERS]}, error.status_code, error.headers)


def _json(content: object, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(json.dumps(content), status, headers, "application/json")
