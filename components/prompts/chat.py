"""Asks an OpenAI-compatible chat endpoint, within a time limit and open to cancellation."""

import ipaddress
import json
import os
import threading
import time
import urllib.request
from concurrent.futures import Future, wait
from contextlib import suppress
from http.client import HTTPException
from typing import NamedTuple
from urllib.error import HTTPError
from urllib.parse import urlsplit

from components.backends.protocol import Reporter
from components.system.errors import RequestError, ResourceError

KEY_VARIABLE = "H3RUN_REWRITE_API_KEY"
MAX_REPLY_BYTES = 4 << 20
ATTEMPTS_WHEN_BUSY = 3
_BUSY = (429, 503)
_POLL_SECONDS = 0.1
_ADVICE = {
    400: "Check rewrite.model and rewrite.max_tokens. If the model cannot see, set rewrite.pictures=false.",
    401: f"Set ${KEY_VARIABLE} to the endpoint's key.",
    403: f"Check that ${KEY_VARIABLE} may use this model.",
    404: "Check rewrite.model, and rewrite.url, which usually ends in /v1.",
    429: "Try again later, or check the account's quota.",
}


class Reply(NamedTuple):
    status: int
    retry_after: str
    body: bytes


class Answer(NamedTuple):
    text: str
    was_cut_off: bool


def check_url(url: str) -> None:
    """Refuses what is no plain web address. The address is saved with the run, so it must hold no secret."""
    try:
        parts = urlsplit(url)
        is_address = parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
    except ValueError:
        is_address = False
    if not is_address or not _is_one_word(url):
        raise RequestError("rewrite.url must be an http or https address, such as http://localhost:8000/v1.")
    if "@" in parts.netloc or parts.query or parts.fragment:
        raise RequestError(f"rewrite.url is saved, so it takes no password or query. Put the key in ${KEY_VARIABLE}.")


def ask(url: str, body: dict[str, object], timeout: float, log: Reporter) -> Answer:
    """Returns the model's answer. A busy endpoint is asked again, and `timeout` covers all the attempts."""
    key = os.environ.get(KEY_VARIABLE, "").strip()
    if not _is_one_word(key):
        raise RequestError(f"${KEY_VARIABLE} holds a space or a character that no key has. Set it again.")
    address = url.rstrip("/").removesuffix("/chat/completions") + "/chat/completions"
    headers = {"Content-Type": "application/json", "User-Agent": "h3run"}
    if key:
        headers["Authorization"] = f"Bearer {key}"
    request = urllib.request.Request(address, json.dumps(body).encode(), headers)
    deadline = time.monotonic() + timeout
    for attempt in range(1, ATTEMPTS_WHEN_BUSY + 1):
        reply = _await_reply(request, deadline, log)
        if reply.status not in _BUSY or attempt == ATTEMPTS_WHEN_BUSY:
            break
        resume = time.monotonic() + (float(reply.retry_after) if reply.retry_after.isdecimal() else 2**attempt)
        if resume >= deadline:
            break
        log.note("The rewriting endpoint is busy, so it will be asked again.")
        while time.monotonic() < resume:
            log.tick(0, 1)
            time.sleep(_POLL_SECONDS)
    # An endpoint may quote the key in an error, which is saved.
    text = reply.body.decode(errors="replace")
    if reply.status != 200:
        raise _refusal(reply.status, text.replace(key, "[key]") if key else text)
    return _read_answer(text)


def _await_reply(request: urllib.request.Request, deadline: float, log: Reporter) -> Reply:
    """Posts from a thread, since a socket's own timeout neither limits a slow trickle nor notices a cancellation."""
    reply: Future[Reply] = Future()

    def post() -> None:
        try:
            reply.set_result(_post(request, max(deadline - time.monotonic(), 0) + 1))
        except Exception as error:
            reply.set_exception(error)

    threading.Thread(target=post, name="rewrite", daemon=True).start()
    while not wait([reply], _POLL_SECONDS).done:
        log.tick(0, 1)
        if time.monotonic() > deadline:
            raise ResourceError("The rewriting endpoint did not answer in time. Check it, or raise rewrite.timeout.")
    try:
        return reply.result()
    except (OSError, HTTPException, UnicodeError) as error:
        reason = getattr(error, "reason", type(error).__name__)
        raise ResourceError(
            f"The rewriting endpoint cannot be reached ({reason}). Check rewrite.url, and that its server is running."
        ) from error


class _NoRedirects(urllib.request.HTTPRedirectHandler):
    """A redirect would take the key to an address that the user did not give."""

    def redirect_request(self, *arguments: object, **options: object) -> None:
        return None


def _post(request: urllib.request.Request, timeout: float) -> Reply:
    proxies = urllib.request.ProxyHandler({} if _is_loopback(urlsplit(request.full_url).hostname) else None)
    try:
        response = urllib.request.build_opener(proxies, _NoRedirects).open(request, timeout=timeout)
    except HTTPError as refusal:
        response = refusal
    with response:
        return Reply(response.status, response.headers.get("Retry-After", ""), response.read(MAX_REPLY_BYTES))


def _is_loopback(host: str | None) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address(host or "").is_loopback
    return host == "localhost"


def _refusal(status: int, text: str) -> ResourceError:
    with suppress(ValueError, LookupError, TypeError):
        text = str(json.loads(text)["error"]["message"])
    is_redirect = 300 <= status < 400
    advice = "Give the final address as rewrite.url." if is_redirect else _ADVICE.get(status, "See its server's log.")
    return ResourceError(f"The rewriting endpoint answered {status}: {' '.join(text.split())[:300]!r}. {advice}")


def _read_answer(text: str) -> Answer:
    try:
        choice = json.loads(text)["choices"][0]
        content = choice["message"]["content"] or ""
        if isinstance(content, list):
            content = "".join(part.get("text", "") for part in content)
        return Answer(content.encode(errors="replace").decode(), choice.get("finish_reason") == "length")
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise ResourceError(
            "The rewriting endpoint's reply is not a chat completion. Check rewrite.url, which usually ends in /v1."
        ) from error


def _is_one_word(text: str) -> bool:
    return text.isascii() and text.isprintable() and " " not in text
