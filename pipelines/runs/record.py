"""This module defines result.json. docs/reference.md explains each field."""

from typing import Literal, NotRequired, TypedDict

from components.cache.upkeep import Listed
from components.request.references import ReferenceFacts
from components.weights.adapters.report import AdapterReport

SCHEMA = 1

Status = Literal["ok", "failed", "skipped", "planned"]


class Failure(TypedDict):
    kind: str
    message: str
    traceback: NotRequired[str]


class CacheUse(TypedDict):
    key: str | None
    hit: bool
    in_memory: NotRequired[bool]


class WindowFacts(TypedDict):
    start: int
    frames: int
    seed: int
    rows: int
    from_cache: bool
    shot: NotRequired[int]  # its row in a shot list, from 1


class DeviceFacts(TypedDict):
    index: int
    name: str
    stage_memory_bytes: dict[str, dict[str, int]]
    exchanged_bytes: int


class Repeats(TypedDict):
    count: int
    warm_up_seconds: float
    seconds: dict[str, dict[str, float]]


class Finding(TypedDict):
    name: str
    ok: bool
    text: str


class Record(TypedDict, total=False):
    """Stages and drivers supply these fields through `Log.add`."""

    schema: int
    status: Status
    error: Failure | None
    output_dir: str
    video_path: str | None
    # What was asked for:
    prompt: str | None  # as the model got it
    original_prompt: str  # as the user gave it, if the group `rewrite` was used
    seed: int | None
    width: int | None
    height: int | None
    frames: int | None
    cuts: list[int]  # the frames that follow a cut between shots
    output_size: list[int]  # the MP4's width and height, if they are not the canvas's
    name: str | None
    swept: dict[str, object]
    choices: dict[str, str | None]
    overrides: list[str]
    config_dir: str  # the user's --config-dir, if any
    settings: dict[str, object]
    # The plan:
    steps: int | None
    sigmas: dict[str, list[float]] | None
    resolved: dict[str, object]
    revisions: dict[str, str]
    downloads: dict[str, int]
    estimated_memory_bytes: dict[str, dict[str, int]]
    available_memory_bytes: dict[str, int]
    references: list[ReferenceFacts]
    # What happened:
    windows: list[WindowFacts]
    device: str
    devices: list[DeviceFacts]
    adapters: list[AdapterReport]
    weight_cache: CacheUse | None
    prompt_cache: CacheUse
    keyframe_modulation: dict[str, str | float]
    contents: dict[str, str]
    rows: int
    skipped_steps: list[int]
    saved_steps: int
    kernels: dict[str, str] | None
    exact_share: float | None
    notes: list[str]
    warnings: list[str]
    versions: dict[str, str]
    # Measurements:
    seconds: dict[str, float]
    step_seconds: list[float]
    forwards_per_second: float | None
    repeats: Repeats
    peak_memory_bytes: dict[str, int]
    stage_memory_bytes: dict[str, dict[str, int]]
    keyframe_psnr: dict[str, float]
    distances: dict[str, object]
    metrics: dict[str, float]
    scores: dict[str, float]
    score_directions: dict[str, str]  # for each score, which way is better
    # Of a sweep, and of the pipelines that render nothing:
    jobs: list["Record"]
    summary_path: str
    report_path: str
    search: dict[str, object]  # its conclusion, its winner and its trials
    source_video: str  # of a clip that was rendered elsewhere
    entries: list[Listed]
    findings: list[Finding]


def unstarted(failure: Failure) -> Record:
    """Returns the record of a command that failed before any job began."""
    return {"schema": SCHEMA, "status": "failed", "video_path": None, "warnings": [], "error": failure}
