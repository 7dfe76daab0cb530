"""Turns a request's body, JSON or a form, into a checked order, and saves its files."""

import json
import re
from pathlib import Path

from pydantic import ValidationError
from starlette.concurrency import run_in_threadpool
from starlette.requests import Request

from components.media.pictures import load_picture, open_picture, picture_refusals
from components.media.probe import VideoFile, probe
from components.request.prompt import MAX_PROMPT_BYTES
from components.serving.options import ServerOptions
from components.serving.shapes import FRAME_SETTINGS, Creation, Extension, Order, Refusal
from components.system.errors import RequestError

MAX_FIELDS = 100
_FORMS = ("multipart/form-data", "application/x-www-form-urlencoded")
_LISTS = ("references", "keyframes", "keyframe_seconds")


async def read_order(request: Request, kind: type[Order] | None, options: ServerOptions) -> Order:
    """Parses and validates the body, or raises a Refusal that names the field at fault.

    Without a `kind`, a body that has the field `video` is an extension.
    """
    content_type = request.headers.get("content-type", "").partition(";")[0].strip().lower()
    if content_type not in ("application/json", *_FORMS):
        raise Refusal(415, "unsupported_media_type", "Send application/json or multipart/form-data.")
    fields = await _form(request, options) if content_type in _FORMS else await _json(request)
    if kind is None:
        kind = Extension if isinstance(fields, dict) and "video" in fields else Creation
    return await run_in_threadpool(_validate, kind, fields)


def _validate(kind: type[Order], fields: object) -> Order:
    try:
        return kind.model_validate(fields)
    except ValidationError as error:
        # An unknown field is reported first, since it may be a misspelling of one that is missing.
        fault = min(error.errors(), key=lambda fault: fault["type"] != "extra_forbidden")
        name = str(fault["loc"][0])[:60] if fault["loc"] else None
        if fault["type"] == "extra_forbidden":
            message = f"There is no field {name!r}. The fields are: {', '.join(kind.model_fields)}."
            raise Refusal(400, "unknown_parameter", message, name) from error
        reason = re.sub(r"^Value error, |, unable to parse .*", "", fault["msg"])
        message = f"{name}: {reason[0].lower()}{reason[1:]}." if name else f"{reason}."
        raise Refusal(400, "invalid_value", message, name) from error


async def _json(request: Request) -> object:
    body = bytearray()  # `request.body()` would keep a copy for as long as the request lasts
    try:
        async for chunk in request.stream():
            body += chunk
        return _parse_json(body)
    finally:
        body.clear()  # A refusal's traceback would hold it until the next garbage collection.


def _parse_json(body: bytearray) -> object:
    # Millions of tiny values would take many times the body's size in memory. Only a prompt can hold many commas.
    if body.count(b",") > 3 * MAX_PROMPT_BYTES:
        raise Refusal(400, "invalid_json", "The body holds far more values than any request has.")
    try:
        return json.loads(body)
    except (ValueError, RecursionError) as error:
        raise Refusal(400, "invalid_json", f"The body is not valid JSON: {error}.") from error


async def _form(request: Request, options: ServerOptions) -> dict[str, object]:
    """Reads a form's fields. Clients write a list as `name[]`, an object as `name[key]`, and null as empty text."""
    fields: dict[str, object] = {}
    lists: dict[str, list[object]] = {}
    limit = options.max_upload_bytes
    async with request.form(max_files=MAX_FIELDS, max_fields=MAX_FIELDS, max_part_size=limit) as form:
        for field_name, part in form.multi_items():
            value: object = part if isinstance(part, str) else await part.read()
            name, brackets = field_name.partition("[")[0], re.findall(r"\[(\w*)\]", field_name[:200])
            keys = [key for key in brackets if key and not key.isdecimal()]
            if keys and keys[-1] in ("type", "detail"):  # Chat clients put these beside an image_url.
                continue
            if name in fields:
                raise Refusal(400, "invalid_value", f"{name[:60]!r} is given twice.", name[:60])
            for key in reversed(keys):
                value = {key: value}
            if value == "" and name != "prompt":
                fields[name] = None
            elif name in _LISTS or len(keys) < len(brackets):
                lists.setdefault(name, []).append(value)
            else:
                fields[name] = value
    return fields | lists


def save_upload(path: Path, content: bytes, setting: str, options: ServerOptions) -> None:
    """Saves a client's file, and refuses one that is too large or of the wrong kind for its setting."""
    path.write_bytes(content)
    with path.open("rb") as file, picture_refusals(path):
        picture = open_picture(file)  # No pixel is decoded.
    if picture is None and setting in FRAME_SETTINGS:
        load_picture(path)  # Its refusal names the picture formats.
    width, height = picture.size if picture else (0, 0)
    if picture is None and isinstance(media := probe(path), VideoFile):
        width, height = media.width, media.height
    if width * height > options.max_picture_megapixels * 1e6:
        limit = f"{options.max_picture_megapixels:g} megapixels"
        raise RequestError(f"{path} is {width}x{height}, past this server's limit of {limit}. Scale it down.")
