"""Checks every request before a route sees it, and formats every refusal."""

import asyncio
import hmac
import json
import re
import time

from starlette.datastructures import MutableHeaders
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from components.serving.options import ServerOptions, as_address, is_loopback
from components.serving.shapes import Refusal

SMALL_BODY_BYTES = 256 << 10  # A body up to this size never waits for others.
SLOWEST_BYTES_PER_SECOND = 16 << 10
_OPEN_PATHS = re.compile(r"/(|health|docs|openapi\.json|page/\w+\.\w+)")  # they hold nobody's data
_HEADERS = {
    "content-security-policy": (
        "default-src 'self'; img-src 'self' data: blob:; frame-ancestors 'none'; base-uri 'none'"
    ),
    "cross-origin-resource-policy": "same-origin",
    "x-content-type-options": "nosniff",
}


class Guards:
    """Checks a request's host, origin, key and body, and adds security headers to the reply."""

    def __init__(self, app: ASGIApp, options: ServerOptions, key: str | None) -> None:
        self._app, self._options, self._key = app, options, key
        self._upload_slots = asyncio.Semaphore(options.max_uploads)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(_HEADERS)
            await send(message)

        request = Request(scope)
        try:
            self._check_host_and_origin(request)
            self._check_key(request)
            _check_size(int(request.headers.get("content-length", 0)), self._options)
        except Refusal as refusal:
            await error_reply(refusal)(scope, receive, send_with_headers)
            return
        body = _Body(receive, self._options, self._upload_slots)
        try:
            await self._app(scope, body.receive, send_with_headers)
        finally:
            body.release()

    def _check_host_and_origin(self, request: Request) -> None:
        """Refuses other sites. Any page can post to a local port, and read from it by pointing its name there."""
        host = request.headers.get("host", "").lower()
        name = re.sub(r":\d*$", "", host).removeprefix("[").removesuffix("]")
        allowed_names = {allowed.lower() for allowed in (self._options.host, *self._options.allowed_hosts)}
        if not (is_loopback(name) or name in allowed_names or (self._key and as_address(name))):
            message = f"This server does not answer to the name {name[:100]!r}. Add it to pipeline.allowed_hosts."
            raise Refusal(403, "foreign_host", message)
        origin = request.headers.get("origin")
        if origin and origin.lower() not in (f"http://{host}", f"https://{host}"):
            raise Refusal(403, "foreign_origin", "Pages from other origins may not use this server.")

    def _check_key(self, request: Request) -> None:
        """Requires the API key, if the server has one. For viewing content, the cookie is enough."""
        path = request.scope["path"]
        if self._key is None or _OPEN_PATHS.fullmatch(path):
            return
        scheme, _, offered = request.headers.get("authorization", "").partition(" ")
        if scheme.lower() == "bearer" and _same(offered, self._key):
            return
        name, token = viewing_cookie(self._key)
        is_viewing = request.method == "GET" and path.endswith("/content")
        if not (is_viewing and _same(request.cookies.get(name, ""), token)):
            raise Refusal(401, "invalid_api_key", "The API key is missing or wrong. Send it as a bearer token.")


class _Body:
    """Reads one request's body within the limits of size and time. A large one first waits for a slot."""

    def __init__(self, receive: Receive, options: ServerOptions, slots: asyncio.Semaphore) -> None:
        self._receive, self._options, self._slots = receive, options, slots
        self._received = 0
        self._started = time.monotonic()
        self._has_slot = False
        self._is_whole = False

    async def receive(self) -> Message:
        if self._is_whole:  # A route only listens for a disconnection now.
            return await self._receive()
        if self._received > SMALL_BODY_BYTES and not self._has_slot:
            await self._take_slot()
        # A client may pause for `client_timeout`, but may not hold its slot for ever by sending a byte now and then.
        seconds_ahead = self._received / SLOWEST_BYTES_PER_SECOND - (time.monotonic() - self._started)
        try:
            async with asyncio.timeout(self._options.client_timeout + min(0, seconds_ahead)):
                message = await self._receive()
        except TimeoutError as error:
            raise Refusal(408, "timeout", "The request arrived too slowly. Send it again.") from error
        self._received += len(message.get("body", b""))
        self._is_whole = not message.get("more_body", False)
        _check_size(self._received, self._options)
        return message

    def release(self) -> None:
        if self._has_slot:
            self._slots.release()

    async def _take_slot(self) -> None:
        try:
            async with asyncio.timeout(self._options.client_timeout):
                await self._slots.acquire()
        except TimeoutError as error:
            raise Refusal(429, "busy", "The server is busy with other uploads. Send it again later.") from error
        self._has_slot = True
        self._started = time.monotonic()


def _check_size(count: int, options: ServerOptions) -> None:
    if count > options.max_upload_bytes:
        limit = f"{options.max_upload_mib:g} MiB"
        raise Refusal(413, "too_large", f"The request is past this server's limit of {limit}. Send smaller files.")


def viewing_cookie(key: str) -> tuple[str, str]:
    """Returns the name and value of the cookie for a <video> element, which cannot send a header.

    The cookie opens only the content of a known id, and does not reveal the key.
    """
    digest = hmac.new(key.encode(), b"h3run viewing", "sha256").hexdigest()
    return f"h3run_{digest[:8]}", digest[8:]


def _same(offered: str, secret: str) -> bool:
    """Compares two secrets in constant time."""
    return hmac.compare_digest(offered.encode(), secret.encode())


def error_reply(refusal: Refusal) -> Response:
    """Returns a refusal as a reply in OpenAI's form."""
    kind = "server_error" if refusal.status >= 500 else "invalid_request_error"
    error = {"message": str(refusal), "type": kind, "param": refusal.param, "code": refusal.code}
    # OpenAI's client repeats some failed calls by itself, and a repeated `create` is a second job.
    headers = {"x-should-retry": "true" if refusal.status == 429 else "false"}
    if refusal.status == 408:
        headers["connection"] = "close"
    if refusal.status == 401:
        headers["www-authenticate"] = "Bearer"
    return Response(json.dumps({"error": error}), refusal.status, headers, "application/json")
