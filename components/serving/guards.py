"""What every request passes before a route sees it, and the form of every refusal."""

import hmac
import json
import re
from collections.abc import Iterable
from pathlib import Path

from starlette.datastructures import MutableHeaders
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from components.serving.options import ServerOptions, as_address, is_loopback
from components.serving.shapes import Refusal
from components.serving.store import UPLOAD

_OPEN_PATHS = re.compile(r"/(|health|docs|openapi\.json|page/\w+\.\w+)")  # they hold nobody's data
_HEADERS = {
    "content-security-policy": "default-src 'self'; img-src 'self' data:; frame-ancestors 'none'; base-uri 'none'",
    "cross-origin-resource-policy": "same-origin",
    "x-content-type-options": "nosniff",
}


class Guards:
    def __init__(self, app: ASGIApp, options: ServerOptions, key: str | None) -> None:
        self._app, self._options, self._key = app, options, key

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        received = 0

        async def counted() -> Message:
            nonlocal received
            message = await receive()
            received += len(message.get("body", b""))
            self._check_size(received)
            return message

        async def with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(_HEADERS)
            await send(message)

        request = Request(scope)
        try:
            self._check_host_and_origin(request)
            self._check_key(request)
            self._check_size(int(request.headers.get("content-length", 0)))
        except Refusal as refusal:
            await error_reply(refusal)(scope, receive, with_headers)
        else:
            await self._app(scope, counted, with_headers)

    def _check_host_and_origin(self, request: Request) -> None:
        """Any web page can post to a local port, and can read from it once its own name is pointed there."""
        host = request.headers.get("host", "").lower()
        name = re.sub(r":\d*$", "", host).removeprefix("[").removesuffix("]")
        named = {own.lower() for own in (self._options.host, *self._options.allowed_hosts)}
        if not (is_loopback(name) or name in named or (self._key and as_address(name))):
            message = f"This server does not answer to the name {name[:100]!r}. Add it to pipeline.allowed_hosts."
            raise Refusal(403, "foreign_host", message)
        if (origin := request.headers.get("origin")) and origin.lower() not in (f"http://{host}", f"https://{host}"):
            raise Refusal(403, "foreign_origin", "Pages from other origins may not use this server.")

    def _check_key(self, request: Request) -> None:
        path = request.scope["path"]
        if self._key is None or _OPEN_PATHS.fullmatch(path):
            return
        scheme, _, given = request.headers.get("authorization", "").partition(" ")
        if scheme.lower() == "bearer" and _same(given, self._key):
            return
        name, token = viewing_cookie(self._key)
        if not (request.method == "GET" and path.endswith("/content") and _same(request.cookies.get(name, ""), token)):
            raise Refusal(401, "invalid_api_key", "The API key is missing or wrong. Send it as a bearer token.")

    def _check_size(self, count: int) -> None:
        if count > self._options.max_upload_bytes:
            limit = f"{self._options.max_upload_mib:g} MiB"
            raise Refusal(413, "too_large", f"The request is past this server's limit of {limit}. Send smaller files.")


def viewing_cookie(key: str) -> tuple[str, str]:
    """A <video> element cannot send a header. This cookie opens the content of a known id only, and hides the key."""
    digest = hmac.new(key.encode(), b"h3run viewing", "sha256").hexdigest()
    return f"h3run_{digest[:8]}", digest[8:]


def _same(given: str, secret: str) -> bool:
    return hmac.compare_digest(given.encode(), secret.encode())


def error_reply(refusal: Refusal) -> Response:
    kind = "server_error" if refusal.status >= 500 else "invalid_request_error"
    error = {"message": str(refusal), "type": kind, "param": refusal.param, "code": refusal.code}
    # OpenAI's client repeats some failed calls by itself, and a repeated `create` is a second job.
    headers = {"x-should-retry": "true" if refusal.status == 429 else "false"}
    headers |= {"www-authenticate": "Bearer"} if refusal.status == 401 else {}
    return Response(json.dumps({"error": error}), refusal.status, headers, "application/json")


def without_paths(message: str, known: Iterable[Path]) -> str:
    """An upload goes by its setting's name. The `known` paths are found even if they hold spaces."""
    for path in sorted({str(path) for path in known} - {"/"}, key=len, reverse=True):
        message = message.replace(path, "/known")

    def hidden(found: re.Match[str]) -> str:
        name = found[0].rpartition("/")[2]
        return name.removeprefix(UPLOAD) if name.startswith(UPLOAD) else "(a path on the server)"

    return re.sub(r"(?<![\w:/)\]])~?/[^\s'\"()]*[^\s'\"().,:;]", hidden, message)
