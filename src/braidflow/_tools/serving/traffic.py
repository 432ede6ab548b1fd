"""Receive requests and send answers within the server's limits on their number, bytes and time."""

from __future__ import annotations

import asyncio
import contextlib
import zlib
from collections.abc import AsyncIterator, Iterable, Iterator, Mapping
from dataclasses import dataclass

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Send

# Each request may hold this much uncounted, so that large ones cannot shut out the small.
_ALLOWANCE = 1 << 16
_INFLATED_AT_ONCE = 1 << 18


@dataclass(frozen=True)
class Limits:
    queue: int
    request_bytes: int
    seconds: int
    """For a body to arrive or leave, and for the requests in progress to end after SIGTERM."""
    bytes_in_flight: int = 256 << 20


@dataclass
class Traffic:
    """What the requests in progress hold. Only the event loop's thread uses it."""

    limits: Limits
    requests: int = 0
    held: int = 0


def busy(cause: str) -> HTTPException:
    return HTTPException(503, cause, {"Retry-After": "1"})


class Exchange:
    """A request and its answer. Within `with`, it has a place in the queue and may hold bytes."""

    def __init__(self, request: Request, send: Send, traffic: Traffic) -> None:
        self.request, self.is_answered = request, False
        self._send, self._traffic, self._limits = send, traffic, traffic.limits
        self._held, self._is_arriving = 0, True

    def __enter__(self) -> None:
        if self._traffic.requests >= self._limits.queue:
            raise busy(f"the queue is full, with {self._limits.queue} requests")
        self._traffic.requests += 1

    def __exit__(self, *exception: object) -> None:
        self._traffic.requests -= 1
        self.hold(0)

    def hold(self, size: int) -> None:
        """Count the request as so many bytes from now on. Alone, it may exceed the limit."""
        counted, others = max(0, size - _ALLOWANCE), self._traffic.held - self._held
        limit = self._limits.bytes_in_flight
        if others and counted > self._held and others + counted > limit:
            raise busy(f"the requests in progress may hold {limit} bytes at most")
        self._traffic.held, self._held = others + counted, counted

    def length(self, header: str, default: int) -> int:
        if (text := self.request.headers.get(header)) is None:
            return default
        if not (text.isascii() and text.isdigit() and len(text) < 19):
            raise HTTPException(400, f"{header} must be a number of bytes")
        return int(text)

    async def body(self) -> bytearray:
        """Bytes count as they arrive, so a length that is only declared takes nothing."""
        self._require_fit(self.length("Content-Length", 0))
        encoding = self.request.headers.get("Content-Encoding", "identity")
        if encoding not in ("identity", "gzip", "deflate"):
            raise HTTPException(415, "Content-Encoding must be gzip or deflate")
        inflater = None if encoding == "identity" else _Inflater()
        body, received = bytearray(), 0
        try:
            async with asyncio.timeout(self._limits.seconds):
                async for chunk in self._chunks():
                    self._require_fit(received := received + len(chunk))
                    for piece in inflater.pieces(chunk) if inflater else [chunk]:
                        self._require_fit(len(body) + len(piece))
                        self.hold(len(body) + len(piece))
                        body += piece
                        if inflater:
                            await asyncio.sleep(0)
            if inflater:
                inflater.require_end()
        except TimeoutError:
            raise HTTPException(408, f"the body took over {self._limits.seconds} s") from None
        except zlib.error as error:
            raise HTTPException(400, f"the body is not valid {encoding}: {error}") from None
        return body

    async def answer(self, headers: Mapping[str, str], parts: Iterable[bytes]) -> None:
        """Send each part once the client has taken the last. A client that stalls is dropped."""
        await self._start(200, [(key.encode(), value.encode()) for key, value in headers.items()])
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(self._limits.seconds):
                for number, part in enumerate(parts):
                    if number:
                        await asyncio.sleep(0)
                    await self._write(part, True)
                await self._write(b"", False)

    async def refuse(self, response: Response) -> None:
        """Answer, and discard the rest of the request.

        To close a connection on unread bytes would reset it, and the client would lose the answer.
        """
        await self._start(response.status_code, response.raw_headers)
        await self._write(bytes(response.body), True)
        with contextlib.suppress(TimeoutError, HTTPException):
            async with asyncio.timeout(self._limits.seconds):
                async for _ in self._chunks():
                    pass
        await self._write(b"", False)

    async def _chunks(self) -> AsyncIterator[bytes]:
        while self._is_arriving:
            message = await self.request.receive()
            self._is_arriving = message.get("more_body", False)
            if message["type"] == "http.disconnect":
                raise HTTPException(400, "the request is cut short")
            yield message.get("body", b"")

    def _require_fit(self, size: int) -> None:
        if size > (limit := self._limits.request_bytes):
            raise HTTPException(413, f"a request may have {limit} bytes at most")

    async def _start(self, status: int, headers: list[tuple[bytes, bytes]]) -> None:
        self.is_answered = True
        await self._send({"type": "http.response.start", "status": status, "headers": headers})

    async def _write(self, part: bytes, has_more: bool) -> None:
        await self._send({"type": "http.response.body", "body": part, "more_body": has_more})


class _Inflater:
    """Decompresses gzip or deflate, a bounded piece at a time."""

    def __init__(self) -> None:
        self._stream = zlib.decompressobj(zlib.MAX_WBITS | 32)

    def pieces(self, chunk: bytes) -> Iterator[bytes]:
        while piece := self._stream.decompress(chunk, _INFLATED_AT_ONCE):
            yield piece
            chunk = self._stream.unconsumed_tail
        if self._stream.unused_data:
            raise zlib.error("bytes follow its end")

    def require_end(self) -> None:
        if not self._stream.eof:
            raise zlib.error("it is cut short")
