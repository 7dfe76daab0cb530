import pytest

from tests.serving.servers import running


@pytest.fixture(scope="session")
def cache_dir(tmp_path_factory):
    return tmp_path_factory.mktemp("cache")


@pytest.fixture(scope="module")
def shared_server(base_model, tmp_path_factory, cache_dir):
    folder = tmp_path_factory.mktemp("my jobs")
    limits = {"max_queue": 2, "max_upload_mib": 2, "max_picture_megapixels": 1, "max_clip_megapixels": 2}
    with running(base_model, folder, cache_dir, {f"pipeline.{key}": value for key, value in limits.items()}) as server:
        yield server


@pytest.fixture
def server(shared_server):
    """Warm, and with no jobs."""
    yield shared_server
    for video in shared_server.videos():
        shared_server.http.delete(f"/v1/videos/{video['id']}")
    shared_server.until(lambda: not list(shared_server.folder.iterdir()))
