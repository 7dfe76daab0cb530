import gc
import os
import tempfile

# Before any library reads them: no test may reach the hub, or touch the user's own downloads.
os.environ |= {"HF_HUB_OFFLINE": "1", "HF_HOME": tempfile.mkdtemp(prefix="h3run-tests-"), "WANDB_MODE": "offline"}
os.environ.pop("HF_HUB_CACHE", None)

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_collection_finish():
    gc.freeze()  # every render ends with a collection, which would otherwise walk all the libraries' objects


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("H3RUN_CACHE_DIR", str(tmp_path / "cache"))


@pytest.fixture(scope="session")
def base_model(tmp_path_factory):
    from tests.support.checkpoints import build_checkpoint

    return build_checkpoint(tmp_path_factory.mktemp("models") / "base")


@pytest.fixture(scope="session")
def student_model(base_model):
    from tests.support.checkpoints import build_student

    return build_student(base_model, base_model.with_name("student"))


@pytest.fixture
def run(tmp_path, base_model):
    from tests.support.runs import Runner

    return Runner(tmp_path, base_model)


@pytest.fixture
def run_student(tmp_path, student_model):
    from tests.support.runs import Runner

    return Runner(tmp_path, student_model)
