"""Defines the server's routes. Their docstrings are shown to clients at /docs."""

import io
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Annotated, Literal

import jinja2
from fastapi import FastAPI, Query, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.exceptions import RequestValidationError
from fastapi.responses import FileResponse, HTMLResponse, JSONResponse
from PIL import Image
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from components.media.probe import VideoFile, probe
from components.media.video import read_video
from components.request.prompt import without_opening
from components.serving.bodies import read_order
from components.serving.guards import Guards, error_reply, viewing_cookie
from components.serving.options import ServerOptions
from components.serving.shapes import (
    Creation,
    Deleted,
    Extension,
    Model,
    ModelList,
    Order,
    Refusal,
    Review,
    Video,
    VideoList,
)
from components.serving.store import Job, Store
from components.system.errors import H3Error
from components.system.run_files import VIDEO

THUMBNAIL_SIDE = 640
MOST_NAME_CHARACTERS = 50
_PAGE = Path(__file__).with_name("page")
_ASSETS = {
    "report.css": _PAGE.parents[1] / "report/templates/report.css",
    "page.css": _PAGE / "page.css",
    "page.js": _PAGE / "page.js",
}
_NO_CACHE = {"cache-control": "no-cache"}

Variant = Literal["video", "thumbnail", "preview", "first_frame", "last_frame"]


@dataclass
class Service:
    """Holds all that the routes need of the program behind them."""

    store: Store
    options: ServerOptions
    model: Model
    prepare: Callable[[Order, str, Path], Job]  # makes the job with this id in this empty folder, or raises a Refusal
    review: Callable[[Order], Review]
    public: Callable[[str], str]  # returns a message as clients may see it
    is_warm: bool = False


def build_app(service: Service, key: str | None) -> FastAPI:
    """Builds the web application. With a `key`, every route that holds data requires it."""
    # FastAPI's own pages load their scripts from a CDN.
    app = FastAPI(title="h3run", version="1", docs_url=None, redoc_url=None, redirect_slashes=False)
    app.add_middleware(Guards, options=service.options, key=key)
    _add_video_routes(app, service)
    _add_other_routes(app, service, key)

    async def refuse(request: Request, error: Exception) -> Response:
        return error_reply(_as_refusal(error, service))

    for kind in (Refusal, HTTPException, RequestValidationError, ClientDisconnect, H3Error, Exception):
        app.add_exception_handler(kind, refuse)
    return app


def _add_video_routes(app: FastAPI, service: Service) -> None:
    store = service.store

    async def submit(request: Request, kind: type[Order]) -> Video:
        store.require_room()  # before a large body is read
        order = await read_order(request, kind, service.options)
        return await run_in_threadpool(store.add, partial(service.prepare, order))

    @app.post("/v1/videos", openapi_extra=_body_schema(Creation))
    async def create(request: Request) -> Video:
        """Queues a clip. What the request leaves out comes from the server's config."""
        return await submit(request, Creation)

    @app.post("/v1/videos/extensions", openapi_extra=_body_schema(Extension))
    async def extend(request: Request) -> Video:
        """Queues a job's clip, or an uploaded video, with more after it. The length is that of the new part."""
        return await submit(request, Extension)

    @app.post("/v1/prompts")
    async def review(request: Request) -> Review:
        """Takes the fields of either route above, and returns the prompt that the model would get, with its findings.

        Nothing is queued. To render that prompt as it is, or after editing it, send it with rewrite=false.
        """
        return await run_in_threadpool(service.review, await read_order(request, None, service.options))

    @app.post("/v1/videos/edits", include_in_schema=False)
    @app.post("/v1/videos/{video_id}/remix", include_in_schema=False)
    async def remix() -> None:
        message = (
            "This server cannot remix or edit a video. To go on from its end, use /v1/videos/extensions "
            "(videos.extend). To make a clip that follows it, send it to /v1/videos among the references."
        )
        raise Refusal(400, "unsupported", message)

    @app.get("/v1/videos")
    def list_videos(
        after: str | None = None,
        limit: Annotated[int, Query(ge=1, le=100)] = 20,
        order: Literal["asc", "desc"] = "desc",
    ) -> VideoList:
        """Lists one page of the jobs, by age. For the next, give its last_id as after.

        The field damaged names the jobs that were found to be unreadable. They can only be deleted.
        """
        found = store.page(after, limit + 1, newest_first=order == "desc")
        videos = found[:limit]
        first_id = videos[0].id if videos else None
        last_id = videos[-1].id if videos else None
        has_more = len(found) > limit
        return VideoList(data=videos, first_id=first_id, last_id=last_id, has_more=has_more, damaged=store.damaged())

    @app.get("/v1/videos/{video_id}")
    async def retrieve(video_id: str, response: Response) -> Video:
        """Returns a job's status and progress. A failed job is a 200 with an error."""
        video = store.get(video_id)
        seconds_left = store.seconds_left(video_id)
        wait = 0.25 if seconds_left is None else min(max(seconds_left / 2, 0.02), 1)
        response.headers["openai-poll-after-ms"] = str(int(1000 * wait))
        return video

    @app.delete("/v1/videos/{video_id}")
    def delete(video_id: str) -> Deleted:
        """Removes a job and its folder, and stops it if it is running."""
        store.delete(video_id)
        return Deleted(id=video_id)

    @app.post("/v1/videos/{video_id}/cancel")
    def cancel(video_id: str) -> Deleted:
        """Removes a job only if it is unfinished. Otherwise the answer is a 409, and the job stays."""
        store.delete(video_id, only_unfinished=True)
        return Deleted(id=video_id)

    @app.get("/v1/videos/{video_id}/content", response_class=Response)
    def content(video_id: str, variant: Variant = "video") -> Response:
        """Returns the MP4 (with range requests), its thumbnail, its latest preview, or a picture it was given."""
        video = store.get(video_id)
        is_picture = variant not in ("video", "thumbnail")
        if not is_picture and video.status != "completed":
            raise Refusal(404, "not_ready", f"The video is {video.status}, and has no content.")
        path = store.folder / video.id / (f"{variant}.png" if is_picture else VIDEO)
        if not path.is_file():
            raise Refusal(404, "not_found", f"The video has no {variant}.")
        if is_picture:  # read at once, since each step replaces the preview
            return Response(path.read_bytes(), headers=_NO_CACHE, media_type="image/png")
        if variant == "thumbnail":
            return Response(_thumbnail(path), 200, {"cache-control": "private, max-age=86400"}, "image/webp")
        return FileResponse(path, filename=download_name(video), content_disposition_type="inline")


def _add_other_routes(app: FastAPI, service: Service, key: str | None) -> None:
    @app.get("/v1/models")
    async def models(response: Response) -> ModelList:
        """Names the loaded model, and what a bare prompt gets from it."""
        if key:
            response.set_cookie(*viewing_cookie(key), path="/v1/videos", httponly=True, samesite="strict")
        return ModelList(data=[service.model])

    @app.get("/health")
    async def health() -> JSONResponse:
        """Answers 200 once the model is warm. Until then it is 503, and jobs wait in the queue."""
        return JSONResponse({"status": "ok" if service.is_warm else "loading"}, 200 if service.is_warm else 503)

    @app.get("/", include_in_schema=False)
    async def page() -> FileResponse:
        return FileResponse(_PAGE / "index.html", headers=_NO_CACHE)

    @app.get("/page/{name}", include_in_schema=False)
    async def asset(name: str) -> FileResponse:
        if name not in _ASSETS:
            raise HTTPException(404)
        return FileResponse(_ASSETS[name], headers=_NO_CACHE)

    @app.get("/docs", include_in_schema=False)
    def docs() -> HTMLResponse:
        template = jinja2.Template((_PAGE / "docs.html").read_text(encoding="utf-8"), autoescape=True)
        return HTMLResponse(template.render(app.openapi()))


def download_name(video: Video) -> str:
    """Returns a file name from the first words of the prompt, and the seed."""
    text = without_opening(video.original_prompt or video.prompt)[:2000]
    without_form = re.sub(r"\w+_\w+:|\[[^\]]*\]|<[^>]*>|\(S\d+\)", " ", text)
    words = "-".join(re.findall(r"\w+", without_form.lower()))
    if len(words) > MOST_NAME_CHARACTERS:
        words = words[: MOST_NAME_CHARACTERS + 1].rsplit("-", 1)[0]
    return f"{words or 'clip'}-{video.seed}.mp4"


def _body_schema(kind: type[Order]) -> dict[str, object]:
    """Describes a body for OpenAPI. FastAPI cannot infer it, since the routes take either JSON or a form."""
    body = {"schema": kind.model_json_schema()}
    return {"requestBody": {"required": True, "content": {"application/json": body, "multipart/form-data": body}}}


def _thumbnail(path: Path) -> bytes:
    """Returns a clip's first frame as a small WebP."""
    video = probe(path)
    assert isinstance(video, VideoFile)
    picture = Image.fromarray(read_video(video, 1, video.width, video.height)[0])
    picture.thumbnail((THUMBNAIL_SIDE, THUMBNAIL_SIDE))
    encoded = io.BytesIO()
    picture.save(encoded, "WEBP", method=0)
    return encoded.getvalue()


def _as_refusal(error: Exception, service: Service) -> Refusal:
    """Translates any exception into what a client may be told of it."""
    match error:
        case Refusal():
            return error
        case HTTPException():
            code = "not_found" if error.status_code == 404 else "invalid_request"
            return Refusal(error.status_code, code, f"{error.detail.rstrip('.')}. See /docs.")
        case RequestValidationError():
            name, reason = str(error.errors()[0]["loc"][-1]), error.errors()[0]["msg"]
            return Refusal(400, "invalid_value", f"{name}: {reason.lower()}.", name)
        case ClientDisconnect():
            return Refusal(400, "invalid_request", "The request was cut short.")
        case H3Error():
            return Refusal(500, error.kind, service.public(str(error)))
    return Refusal(500, "bug", "The server met a bug. Its log has the details.")
