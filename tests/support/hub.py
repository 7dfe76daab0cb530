"""A model hub on loopback, which speaks enough of the protocol for `huggingface_hub`."""

import hashlib
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

COMMIT = "c0" * 20


class Handler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.answer(send_body=False)

    def do_GET(self):
        self.answer(send_body=True)

    def answer(self, send_body):
        hub = self.server
        path, _, on_storage = self.path.partition("?")
        repository, name = re.fullmatch(r"/(.+?/.+?)/resolve/[^/]+/(.*)", unquote(path)).groups()
        if re.fullmatch(hub.unavailable, name):
            hub.refused += 1
            return self.reply(503, {})
        if repository not in hub.repositories:
            return self.reply(401, {"X-Error-Code": "GatedRepo" if "gated" in repository else "RepoNotFound"})
        if not (file := hub.repositories[repository] / name).is_file():
            return self.reply(404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": COMMIT})
        data = file.read_bytes()
        headers = {"X-Repo-Commit": COMMIT, "ETag": f'"{hashlib.sha256(data).hexdigest()}"'}
        if name.endswith(".safetensors") and not on_storage:  # as the hub sends weights to another host
            storage = f"http://localhost:{hub.server_port}{self.path}?storage"
            linked = {"X-Linked-Etag": headers["ETag"], "X-Linked-Size": len(data), "Location": storage}
            return self.reply(302, {"X-Repo-Commit": COMMIT, **linked})
        span = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))
        start, stop = (int(span[1]), int(span[2] or len(data)) + 1) if span else (0, len(data))
        body = data[start:stop]
        self.reply(206 if span else 200, headers, len(body))
        if send_body:
            is_header_read = span and span[2]
            sent = body if is_header_read else body[: max(0, hub.cut_off_at.get(name, len(data)) - start)]
            if not is_header_read:
                hub.sent[name] = hub.sent.get(name, 0) + len(sent)
            self.wfile.write(sent)
        return None

    def reply(self, status, headers, length=0):
        self.send_response(status)
        for key, value in {**headers, "Content-Length": length}.items():
            self.send_header(key, str(value))
        self.end_headers()

    def log_message(self, *arguments):
        pass


@contextmanager
def serve(repositories):
    """`sent` counts the bytes downloaded of each file, and `cut_off_at` drops a file's connection at an offset."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as hub:
        hub.repositories, hub.sent, hub.cut_off_at = repositories, {}, {}
        hub.unavailable, hub.refused = "", 0  # a pattern of names that get a 503, and how many did
        hub.url = f"http://127.0.0.1:{hub.server_port}"
        threading.Thread(target=hub.serve_forever, kwargs={"poll_interval": 0.05}, daemon=True).start()
        yield hub
        hub.shutdown()
