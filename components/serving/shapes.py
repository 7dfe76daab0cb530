"""Defines what the API takes and returns: OpenAI's fields, and ours beside them."""

import base64
import re
from dataclasses import dataclass
from typing import Annotated, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, PlainValidator, WithJsonSchema, field_validator, model_validator

from components.h3.geometry import FPS
from components.request.prompt import MAX_PROMPT_BYTES
from components.request.references import MOST_FILES
from components.request.settings import RequestSettings
from components.system.fields import Kind, fields_of_kind

MOST_KEYFRAMES = 32
# The API's field for each setting that has another name there.
FIELD_OF_SETTING = {
    "first_frame": "input_reference",
    "continue_from": "video",
    "output_size": "size",
    "duration": "seconds",
    "scheduler.steps": "num_inference_steps",
    "scheduler.video_shift": "flow_shift",
    "scheduler.audio_shift": "audio_flow_shift",
}
FRAME_SETTINGS = ("first_frame", "last_frame", "keyframes")  # Their files are pictures that become frames of the clip.
LIST_SETTINGS = fields_of_kind(RequestSettings, Kind.FILE | Kind.LIST)  # Each of these takes several files.

Values = dict[str, object]  # settings, by the command line's keys


class Refusal(Exception):
    """A refusal is sent to the client as an error in OpenAI's form."""

    def __init__(self, status: int, code: str, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.status, self.code, self.param = status, code, param


@dataclass(frozen=True)
class FileId:
    """Names a file that an earlier job was given."""

    text: str


def _file(value: object) -> bytes | FileId:
    """Reads an upload, a base64 data: URL or a file's id, in any of the wrappings that clients put around them."""
    if isinstance(value, list):
        if len(value) != 1:
            raise ValueError("it takes one file. Send several as references or keyframes")
        value = value[0]
    if isinstance(value, dict) and isinstance(value.get("file_id"), str):
        return FileId(value["file_id"])
    for key in ("image_url", "url"):
        if isinstance(value, dict) and value.keys() - {"type", "detail"} == {key}:
            value = value[key]
    if isinstance(value, bytes):
        return value
    header = re.match(r"data:[^,]{0,200};base64,", value) if isinstance(value, str) else None
    if header is None:
        raise ValueError("send the file itself, or a base64 data: URL. The server opens no path and fetches no URL")
    encoded = header.string[header.end() :].encode().translate(None, b" \t\r\n")
    return base64.b64decode(encoded, validate=True)


def _job_or_file(value: object) -> str | bytes | FileId:
    if isinstance(value, dict) and value.keys() == {"id"}:
        value = value["id"]
    return value if isinstance(value, str) and not value.startswith("data:") else _file(value)


_BINARY = WithJsonSchema({"type": "string", "format": "binary"})
File = Annotated[bytes | FileId, PlainValidator(_file), _BINARY]


class Order(BaseModel):
    """What a request leaves out comes from the server's config."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    prompt: str = Field(max_length=MAX_PROMPT_BYTES, description="Literal text. It may be empty if there is a picture.")
    rewrite: bool = Field(True, description="With false, a server that rewrites prompts leaves this one as it is.")
    original_prompt: str | None = Field(None, max_length=MAX_PROMPT_BYTES, description="Kept beside a rewritten one.")
    model: str | None = Field(None, description="The one that /v1/models names.")
    size: str | None = Field(None, description="WIDTHxHEIGHT, in even numbers.")
    seconds: float | Literal["soundtrack"] | None = Field(None, description="The length, or the word soundtrack.")
    num_frames: int | None = Field(None, gt=0, description="One window's length in place of seconds, at 24 a second.")
    seed: int | None = Field(None, description="From 0 to 2^64 - 1.")
    num_inference_steps: int | None = Field(None, description="Counts forwards.")
    flow_shift: float | None = Field(None, description="The video's schedule shift.")
    audio_flow_shift: float | None = Field(None, description="The sound's schedule shift.")
    last_frame: File | None = Field(None, description="A picture, as a file or a data: URL.")
    references: list[File] | None = Field(None, max_length=MOST_FILES, description="Pictures, videos and sounds.")
    keyframes: list[File] | None = Field(None, max_length=MOST_KEYFRAMES, description="Pictures for given times.")
    keyframe_seconds: list[Annotated[float, Field(ge=0)]] | None = Field(None, description="A time for each keyframe.")
    soundtrack: File | None = Field(None, description="A sound that the picture follows.")
    fit: Literal["crop", "pad", "stretch"] | None = Field(None, description="For pictures of another shape.")
    user: str | None = Field(None, description="Ignored. Proxies such as LiteLLM add it.")

    @field_validator(
        "seconds", "num_frames", "seed", "num_inference_steps", "flow_shift", "audio_flow_shift", mode="before"
    )
    @classmethod
    def _is_no_flag(cls, value: object) -> object:
        if isinstance(value, bool):
            raise ValueError("it is not a flag")
        return None if value == "auto" else value

    @field_validator("seconds")
    @classmethod
    def _is_a_length(cls, seconds: float | str | None) -> float | str | None:
        if isinstance(seconds, float) and seconds < 0.001:
            raise ValueError("it must be more than 0")
        return seconds

    @field_validator("size")
    @classmethod
    def _is_a_size(cls, size: str | None) -> str | None:
        if size is None or size.lower() == "auto":
            return None
        sides = re.fullmatch(r" *([0-9]{1,5}) *[xX*\u00d7] *([0-9]{1,5}) *", size)
        if sides is None:
            raise ValueError("write it as WIDTHxHEIGHT, such as 1280x720")
        return f"{int(sides[1])}x{int(sides[2])}"

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        if None not in (self.seconds, self.num_frames):
            raise Refusal(400, "invalid_value", "Give seconds or num_frames, not both.", "seconds")
        if len(self.keyframes or ()) != len(self.keyframe_seconds or ()):
            raise Refusal(400, "invalid_value", "Give each of the keyframes one time in keyframe_seconds.", "keyframes")
        return self

    def values(self) -> Values:
        """Returns the fields that are plain settings. Each also clears its alternative, such as `prompt_file`."""
        optional = {
            "seed": self.seed,
            "fit": self.fit,
            "scheduler.steps": self.num_inference_steps,
            "scheduler.video_shift": self.flow_shift,
            "scheduler.audio_shift": self.audio_flow_shift,
            "rewrite": None if self.rewrite else "none",
        }
        values: Values = {key: value for key, value in optional.items() if value is not None}
        if self.seconds or self.num_frames:
            values |= {"duration": self.seconds, "frames": self.num_frames}
        return {"prompt": self.prompt, "prompt_file": None} | values

    @classmethod
    def file_fields(cls) -> dict[str, str]:
        """Returns the name of each field that takes files, with the setting that it is for."""
        settings = {FIELD_OF_SETTING.get(key, key): key for key in fields_of_kind(RequestSettings, Kind.FILE)}
        return {field: settings[field] for field in cls.model_fields if field in settings}

    def uploads(self) -> dict[str, list[File]]:
        """Returns the order's files, by the setting that they are for."""
        uploads = {}
        for field, setting in self.file_fields().items():
            value = getattr(self, field)
            if isinstance(value, bytes | FileId):
                uploads[setting] = [value]
            elif isinstance(value, list) and value:
                uploads[setting] = value
        return uploads


class Creation(Order):
    input_reference: File | None = Field(None, description="The first frame, as a file or a data: URL.")


class Extension(Order):
    prompt: str = Field("", max_length=MAX_PROMPT_BYTES, description="Without one, a job's last prompt goes on.")
    video: Annotated[str | bytes | FileId, PlainValidator(_job_or_file), _BINARY] = Field(
        description="A video file, or a completed job's id, by itself or in an object's field id."
    )


def sides_of(size: str) -> tuple[int, int]:
    width, height = size.split("x")
    return int(width), int(height)


class Clip(BaseModel):
    """Says what a request comes to, with the server's config."""

    model: str
    adapter: str | None = None
    size: str
    canvas: str | None = Field(None, description="The size at which the model draws it.")
    fit: str = "crop"
    seconds: str
    num_frames: int
    seed: int
    num_inference_steps: int
    flow_shift: float
    audio_flow_shift: float
    pictures: list[str] = Field(description="Which of the variants first_frame and last_frame it has.")
    references: list[str] = Field([], description="Their labels, as a prompt names them.")
    notes: list[str]
    findings: list[str] = Field([], description="Where the prompt departs from the form that the model knows.")


def seconds_of(frames: int) -> str:
    """Formats a length in seconds, rounded down so that asking for it again gives the same frames."""
    return f"{frames * 100 // FPS / 100:g}"


class Fault(BaseModel):
    code: str
    message: str


class GivenFile(BaseModel):
    field: str
    file_id: str
    seconds: float | None = None  # of a keyframe


class Video(Clip):
    id: str
    object: Literal["video"] = "video"
    status: Literal["queued", "in_progress", "completed", "failed"] = "queued"
    progress: int = 0
    created_at: int
    completed_at: int | None = None
    expires_at: None = None
    prompt: str
    original_prompt: str | None = Field(None, description="The user's own words, if the prompt was rewritten.")
    files: list[GivenFile] = Field([], description="What it was given. Another request can send a file_id as a file.")
    remixed_from_video_id: str | None = Field(None, description="The job that it continues.")
    added_seconds: str | None = Field(None, description="How much it adds to that job's clip.")
    error: Fault | None = None
    previews: int = Field(0, description="While it runs, how often the variant preview has been drawn.")


class Review(BaseModel):
    """Holds the prompt that the model would get for a request."""

    prompt: str
    original_prompt: str | None
    findings: list[str]


class VideoList(BaseModel):
    object: Literal["list"] = "list"
    data: list[Video]
    first_id: str | None
    last_id: str | None
    has_more: bool
    damaged: list[str] = Field([], description="The ids of jobs that cannot be read, and can only be deleted.")


class Deleted(BaseModel):
    id: str
    object: Literal["video.deleted"] = "video.deleted"
    deleted: Literal[True] = True


class Model(BaseModel):
    id: str
    object: Literal["model"] = "model"
    created: int
    owned_by: str = "h3run"
    defaults: Clip
    checks_prompts: bool = False
    rewrites_prompts: bool = False


class ModelList(BaseModel):
    object: Literal["list"] = "list"
    data: list[Model]
