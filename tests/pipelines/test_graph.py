import weakref
from contextlib import contextmanager

import pytest

from components.errors import RequestError
from pipelines.graph import Graph, Stage


class Value:
    pass


def test_stages_run_after_what_they_read_and_unread_values_are_dropped():
    order, seen = [], {}

    def make(start):
        value = Value()
        seen["value"] = weakref.ref(value)
        return value

    @contextmanager
    def observe(name):
        order.append(name)
        yield

    stages = [
        Stage(
            "last",
            lambda alive, label: seen.update({label: (alive, seen["value"]())}),
            {"alive": "use"},
            {"label": "end"},
        ),
        Stage("use", lambda value: seen["value"]() is value, {"value": "make"}, {}),
        Stage("make", make, {"start": "input"}, {}),
    ]
    Graph(stages, ["input"]).run({"input": 1}, observe)
    assert order == ["make", "use", "last"]
    assert seen["end"] == (True, None)


@pytest.mark.parametrize(
    ("reads", "message"),
    [({"x": "nothing"}, "reads 'nothing'"), ({"x": "a"}, "wait for each other"), ({"y": "input"}, "wired wrongly")],
)
def test_wrong_wiring(reads, message):
    with pytest.raises(RequestError, match=message):
        Graph([Stage("a", lambda x: x, reads, {})], ["input"])


def test_a_stage_is_added_in_config_alone(run, tmp_path, monkeypatch):
    (tmp_path / "counting_stages.py").write_text(
        "def count(log, latents, unit):\n    log.note(f'{latents.video.size} {unit}')\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    stage = {"_target_": "counting_stages.count", "reads": {"log": "log", "latents": "denoise"}, "unit": "values"}
    record = run(**{"+pipeline.stages.count": stage}).record
    assert f"{24 * 7 * 4 * 6} values" in record["notes"]
    assert "count" in record["seconds"]
