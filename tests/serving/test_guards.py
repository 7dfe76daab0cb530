"""Who may use the server, how much they may send, and where it agrees to listen."""

import http.client
import select
import socket
import subprocess
import sys
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from unittest import mock

import pytest
from starlette.testclient import TestClient

from components.serving import options as server_options
from components.serving.app import Service, build_app
from components.serving.listening import answering, open_socket
from components.serving.options import ServerOptions
from components.serving.shapes import Model, Video
from components.serving.store import Job, Store
from components.serving.wording import field_at_fault, for_clients, without_paths
from components.system.errors import RequestError
from tests.serving.servers import Server, refusal
from tests.serving.test_store import CLIP, add
from tests.support.runs import ROOT, in_process


def app(folder, options, key=None):
    """Returns the routes and guards, with no model behind them."""

    def prepare(order, name, job_folder):
        return Job(video=Video(id=name, created_at=0, prompt=order.prompt, **dict(CLIP)), values={}, files={})

    model = Model(id="mini", created=0, defaults=CLIP)
    return build_app(Service(Store(folder, 4, print), options, model, prepare, mock.Mock(), str), key)


def client(folder, key=None, **options):
    return TestClient(app(folder, ServerOptions(**options), key), base_url="http://127.0.0.1:8000")


def test_only_its_own_names_and_pages_are_answered(tmp_path):
    http = client(tmp_path, allowed_hosts=("Studio.example",))
    for host in ("localhost:9000", "[::1]:8000", "127.0.0.1", "studio.example"):
        assert http.get("/v1/videos", headers={"host": host, "origin": f"http://{host}"}).status_code == 200
    for host in ("other.example:8000", "127.0.0.1.example", "localhost.example", "192.0.2.1", ""):
        assert refusal(http.get("/", headers={"host": host}), 403)["code"] == "foreign_host"
    for origin in ("http://other.example", "null", "http://127.0.0.1:8001", "http://127.0.0.1:8000.example"):
        reply = http.post("/v1/videos", data={"prompt": "A cat"}, headers={"origin": origin})
        assert refusal(reply, 403)["code"] == "foreign_origin"
    assert list(tmp_path.iterdir()) == []
    assert (http.get("/health").status_code, http.get("/health").json()) == (503, {"status": "loading"})


def test_a_key_is_required_once_it_is_set(tmp_path):
    http, right = client(tmp_path, key="secret"), {"authorization": "Bearer secret"}
    video = "/v1/videos/" + http.post("/v1/videos", json={"prompt": "A cat"}, headers=right).json()["id"]
    calls = [("GET", "/v1/models"), ("GET", "/v1/videos"), ("POST", "/v1/videos"), ("GET", video), ("DELETE", video)]
    for given in (b"", b"Bearer ", b"Bearer secre", b"Bearer secrets", b"Basic secret", "Bearer é".encode()):
        for method, path in (*calls, ("GET", f"{video}/content")):
            refusal(http.request(method, path, headers={b"authorization": given}), 401)
    assert http.get("/", headers={"host": "192.0.2.1:8000"}).status_code == 200

    cookie = http.get("/v1/models", headers=right).headers["set-cookie"]
    assert "secret" not in cookie
    assert refusal(http.get(f"{video}/content"), 404)["code"] == "not_ready"
    for method, path in calls:
        refusal(http.request(method, path), 401)


def test_an_oversized_upload_is_refused_as_it_arrives(server):
    large = {"input_reference": bytes(2 << 20)}
    assert "2 MiB" in refusal(server.http.post("/v1/videos", data={"prompt": "a"}, files=large), 413)["message"]

    opening = b'--a\r\nContent-Disposition: form-data; name="input_reference"; filename="a"\r\n\r\n'
    for content_type in ("multipart/form-data; boundary=a", "application/json"):
        connection = http.client.HTTPConnection(server.url.removeprefix("http://"), timeout=60)
        connection.putrequest("POST", "/v1/videos")
        connection.putheader("content-type", content_type)
        connection.putheader("transfer-encoding", "chunked")
        connection.endheaders()
        for chunk in (opening, bytes(2 << 20)):  # of no stated length, and never ended
            connection.send(b"%x\r\n%s\r\n" % (len(chunk), chunk))
        assert connection.getresponse().status == 413
        connection.close()
    assert list(server.folder.iterdir()) == []


@contextmanager
def listening(folder, **options):
    """Yields a function that connects to the routes, which have no model, and sends some bytes."""
    options = ServerOptions(port=0, **options)
    with open_socket(options) as listener, answering(app(folder, options), listener, options), ExitStack() as stack:

        def connect(content=b""):
            connection = stack.enter_context(socket.create_connection(listener.getsockname(), timeout=60))
            connection.sendall(content)
            return connection

        yield connect


def upload_head(length):
    head = "POST /v1/videos HTTP/1.1\r\nhost: localhost\r\ncontent-type: application/json\r\ncontent-length: {}\r\n\r\n"
    return head.format(length).encode()


def all_it_gets(connection):
    """Reads until the server ends the connection."""
    received = b""
    with suppress(ConnectionError):
        while chunk := connection.recv(1 << 20):
            received += chunk
    return received


def test_every_kind_of_stalled_client_is_dropped(tmp_path):
    with listening(tmp_path, client_timeout=0.5, max_upload_mib=1) as connect:
        silent, half_a_head = connect(), connect(b"GET / HT")
        half_a_body, refused = connect(upload_head(100) + b"{"), connect(upload_head(2 << 20))
        assert refused.recv(12) == b"HTTP/1.1 413"
        refused.sendall(b"x")  # which stops Uvicorn's own timer
        trickle = connect(upload_head(10**6))
        while not select.select([trickle], [], [], 0.1)[0]:
            trickle.sendall(b" ")
        assert [all_it_gets(connection)[9:12] for connection in (silent, half_a_head, half_a_body)] == [
            b"",
            b"",
            b"408",
        ]
        assert b"too_large" in all_it_gets(refused)


def test_a_client_that_stops_reading_is_dropped(tmp_path):
    store, size = Store(tmp_path, 1, print), 32 << 20
    name = add(store)
    store.finish(next(store.take()), None)
    (tmp_path / name / "video.mp4").write_bytes(bytes(size))
    with listening(tmp_path, client_timeout=0.3, max_connections=1) as connect:
        stalled = connect(f"GET /v1/videos/{name}/content HTTP/1.1\r\nhost: localhost\r\n\r\n".encode())
        assert stalled.recv(12) == b"HTTP/1.1 200"
        Server.until(lambda: connect(b"GET /v1/videos HTTP/1.1\r\nhost: localhost\r\n\r\n").recv(12).endswith(b"200"))
        assert len(all_it_gets(stalled)) < size


def test_a_newcomer_takes_an_idle_connections_place_and_never_a_busy_ones(tmp_path):
    listing = b"GET /v1/videos HTTP/1.1\r\nhost: localhost\r\n\r\n"
    with listening(tmp_path, max_connections=2, client_timeout=100) as connect:

        def busy():
            connection = connect(upload_head(14).replace(b"host:", b"expect: 100-continue\r\nhost:"))
            assert connection.recv(100).startswith(b"HTTP/1.1 100")
            return connection

        first, idle = busy(), connect()
        busy()
        assert all_it_gets(idle) == b""
        assert connect(listing).recv(12) == b"HTTP/1.1 503"
        first.sendall(b'{"prompt":"a"}')
        assert first.recv(12) == b"HTTP/1.1 200"


def test_an_id_reaches_nothing_outside_the_store(server):
    name = server.finished(server.create())["id"]
    around = f"..%2F{server.folder.name.replace(' ', '%20')}%2F{name}"
    for given in ("..", "%2e%2e", around, f"{name}%2F..%2F{name}", f"{name}/../{name}", f"{name}%00"):
        for method, ending in (("GET", ""), ("GET", "/content"), ("DELETE", "")):
            connection = http.client.HTTPConnection(server.url.removeprefix("http://"))  # which tidies no path
            connection.request(method, f"/v1/videos/{given}{ending}")
            assert connection.getresponse().status == 404
            connection.close()
    refusal(server.http.get(f"/v1/videos/{name}/content?variant=../result"))
    refusal(server.http.get("/page/..%2Fapp.py"), 404)
    assert server.video(name)["status"] == "completed"


@pytest.mark.parametrize(
    ("message", "public"),
    [
        ("/my jobs/.v.partial/upload_last_frame is damaged.", "last_frame is damaged."),
        ("Cannot write /my jobs/v/a.mp4: full.", "Cannot write (a path on the server): full."),
        ("See '/other/x', or ~/y.", "See '(a path on the server)', or (a path on the server)."),
        ("/my jobs/v/upload_files/soundtrack_1.wav is short.", "soundtrack is short."),
        ("/my jobs/v/upload_soundtrack_1/song.flac is short.", "soundtrack is short."),
        ("/my jobs/v/upload_files/continue_from_1/ending.mov is short.", "continue_from is short."),
        ("/my jobs/v/upload_files/references_1.png is small.", "references_1 is small."),
        ("/my jobs/v/upload_keyframes_2@1.5 is late.", "keyframes_2@1.5 is late."),
        ("End it with </d>.", "End it with </d>."),
        ("org/model takes 16/9, and/or 1 / 2.", "org/model takes 16/9, and/or 1 / 2."),
    ],
)
def test_paths_are_taken_out_of_messages(message, public):
    assert without_paths(message, [Path("/"), Path("/my jobs")]) == public


@pytest.mark.parametrize(
    ("message", "public", "field"),
    [
        ("first_frame is damaged. Give the path of a picture file.", "input_reference is damaged.", "input_reference"),
        (
            "scheduler.steps must be 8. Or set adapter.recipe=none.",
            "num_inference_steps must be 8.",
            "num_inference_steps",
        ),
        ("The prompt is empty. Type it. Or add windows=1.", "The prompt is empty. Type it.", "prompt"),
        ("The keyframe keyframes_2@1.5 is late.", "The keyframe keyframes_2 at 1.5 s is late.", "keyframes"),
        ("It failed. The latents are saved. To finish the run: h3run replay=x", "It failed.", None),
        ("soundtrack has no sound.", "soundtrack has no sound.", "soundtrack"),
        ("It ends before soundtrack_start.", "It ends before soundtrack_start.", "soundtrack"),
        ("duration=soundtrack needs a soundtrack.", "seconds=soundtrack needs a soundtrack.", "seconds"),
        ("continue_from is not a video.", "video is not a video.", "video"),
    ],
)
def test_messages_speak_of_the_apis_fields(message, public, field):
    assert (for_clients(message), field_at_fault(public)) == (public, field)


def test_another_address_needs_a_key(monkeypatch, capsys):
    monkeypatch.setattr(socket, "create_server", mock.Mock(side_effect=AssertionError("It must not listen.")))
    monkeypatch.setenv("H3RUN_API_KEY", " ")
    for host in ("::", "studio.example", ""):
        with pytest.raises(RequestError, match="H3RUN_API_KEY"):
            ServerOptions(host)
    assert in_process("pipeline=serve", "pipeline.host=0.0.0.0") == 2
    assert "H3RUN_API_KEY" in capsys.readouterr().err
    monkeypatch.setenv("H3RUN_API_KEY", "secret")
    assert in_process("pipeline=serve", "pipeline.host=0.0.0.0", "dry_run=true") == 0
    assert "denoise" in capsys.readouterr().out


def test_it_says_why_it_cannot_start(server, tmp_path, monkeypatch, capsys):
    taken = f"pipeline.port={server.url.rpartition(':')[2]}"
    for arguments, code, words in (
        ([taken, f"output_dir={tmp_path}"], 3, "Choose another pipeline.port"),
        (["pipeline.port=0", f"output_dir={server.folder}"], 2, "Another run is writing"),
        (["pipeline.max_queue=0"], 2, "pipeline.max_queue must be"),
    ):
        assert in_process("pipeline=serve", *arguments) == code
        assert words in capsys.readouterr().err
    monkeypatch.setattr(server_options, "find_spec", lambda name: None)
    assert in_process("pipeline=serve") == 3
    assert "pip install 'h3run[serve]'" in capsys.readouterr().err


def test_a_dry_run_needs_neither_the_extra_nor_torch():
    script = (
        "import sys; sys.modules.update(dict.fromkeys(('fastapi', 'starlette', 'uvicorn', 'torch')));"
        "from pipelines.cli.command import Command; sys.exit(Command(['pipeline=serve', 'dry_run=true']).run())"
    )
    done = subprocess.run([sys.executable, "-c", script], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
