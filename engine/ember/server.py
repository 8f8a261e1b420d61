"""The HTTP server."""

import asyncio
import contextlib
import socket
import sys
import time
from collections.abc import AsyncIterator, Mapping

import msgspec
import uvicorn
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response, StreamingResponse
from starlette.routing import Route

from ember.engine import Engine, Output, Sequence
from ember.errors import EmberError, InputError
from ember.protocol import Chat, Completion, Generation, Json
from ember.worker import Worker

MAX_BODY_BYTES = 4 * 2**20


class Server:
    """OpenAI's endpoints, for one model."""

    def __init__(self, engine: Engine, name: str) -> None:
        self._engine = engine
        self._name = name
        self._worker = Worker(engine)
        self._started = int(time.time())
        routes = [
            Route("/health", self._health),
            Route("/v1/models", self._models),
            Route("/v1/completions", self._completions, methods=["POST"]),
            Route("/v1/chat/completions", self._chat, methods=["POST"]),
        ]
        handlers = dict.fromkeys((HTTPException, EmberError, ClientDisconnect, Exception), _refuse)
        self.app = Starlette(routes=routes, exception_handlers=handlers, lifespan=self._lifespan)

    def run(self, listener: socket.socket) -> None:
        """Serve until a signal arrives."""
        host, port = listener.getsockname()[:2]
        engine = self._engine
        print(
            f"serving {self._name} on {engine.device} in {engine.dtype}, with a context of "
            f"{engine.context} tokens, at http://{f'[{host}]' if ':' in host else host}:{port}",
            file=sys.stderr,
        )
        uvicorn.Server(uvicorn.Config(self.app, timeout_graceful_shutdown=5)).run([listener])

    @contextlib.asynccontextmanager
    async def _lifespan(self, app: Starlette) -> AsyncIterator[None]:
        stepping = asyncio.create_task(self._worker.run())
        yield
        stepping.cancel()

    async def _health(self, request: Request) -> Response:
        running, waiting = len(self._engine.running), len(self._engine.waiting)
        return _json({"status": "ok", "running": running, "waiting": waiting})

    async def _models(self, request: Request) -> Response:
        model = {"id": self._name, "object": "model", "created": self._started, "owned_by": "ember"}
        return _json({"object": "list", "data": [model]})

    async def _completions(self, request: Request) -> Response:
        return await self._generate(request, Completion)

    async def _chat(self, request: Request) -> Response:
        return await self._generate(request, Chat)

    async def _generate(self, request: Request, schema: type[Generation]) -> Response:
        job = await _parse(request, schema)
        if job.model != self._name:
            raise HTTPException(404, f"there is no model {job.model!r}; ask for {self._name!r}")
        sequences = await asyncio.to_thread(self._prepare, job)
        if job.stream:
            return StreamingResponse(self._stream(job, sequences), media_type="text/event-stream")

        outputs: dict[Sequence, list[Output]] = {sequence: [] for sequence in sequences}
        async with contextlib.aclosing(self._worker.generate(sequences)) as stream:
            async for output in stream:
                if await request.is_disconnected():
                    raise ClientDisconnect
                outputs[output.sequence].append(output)
        choices = [job.choice(index, found) for index, found in enumerate(outputs.values())]
        return _json({**job.envelope(), "choices": choices, "usage": _usage(sequences)})

    def _prepare(self, job: Generation) -> list[Sequence]:
        sampling = job.sampling()
        return [self._engine.prepare(p, sampling) for p in job.prompts(self._engine.tokenizer)]

    async def _stream(self, job: Generation, sequences: list[Sequence]) -> AsyncIterator[bytes]:
        envelope, begun = job.envelope(), set[int]()
        try:
            async with contextlib.aclosing(self._worker.generate(sequences)) as stream:
                async for output in stream:
                    index = sequences.index(output.sequence)
                    choice = job.choice(index, [output], first=index not in begun)
                    begun.add(index)
                    yield _event({**envelope, "choices": [choice]})
            if job.stream_options and job.stream_options.include_usage:
                yield _event({**envelope, "choices": [], "usage": _usage(sequences)})
        except EmberError as error:  # The status line has gone out already.
            yield _event(_error(500, str(error)))
        yield b"data: [DONE]\n\n"


def listen(host: str, port: int) -> socket.socket:
    """Take the address, so that a clash shows before a model is loaded."""
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family)
    except (OSError, OverflowError) as error:
        raise InputError(
            f"cannot listen on {host}:{port}: {error}\n  Choose another --host or --port."
        ) from error
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


async def _parse(request: Request, schema: type[Generation]) -> Generation:
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > MAX_BODY_BYTES:
            raise HTTPException(413, f"the request is over {MAX_BODY_BYTES} bytes; shorten it")
    try:
        return msgspec.json.decode(body, type=schema)
    except (msgspec.DecodeError, ValueError, RecursionError) as error:
        raise InputError(f"the request is malformed: {error}") from error


async def _refuse(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        message = f"{request.method} {request.url.path}: {error.detail}"
        return _json(_error(error.status_code, message), error.status_code, error.headers)
    status = 400 if isinstance(error, InputError | ClientDisconnect) else 500
    return _json(_error(status, str(error)), status)


def _error(status: int, message: str) -> Json:
    kind = "invalid_request_error" if status < 500 else "server_error"
    return {"error": {"message": message, "type": kind, "param": None, "code": None}}


def _usage(sequences: list[Sequence]) -> Json:
    prompt = sum(sequence.prompt_length for sequence in sequences)
    total = sum(len(sequence.tokens) for sequence in sequences)
    return {"prompt_tokens": prompt, "completion_tokens": total - prompt, "total_tokens": total}


def _json(body: Json, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(msgspec.json.encode(body), status, headers, "application/json")


def _event(body: Json) -> bytes:
    return b"data: " + msgspec.json.encode(body) + b"\n\n"
