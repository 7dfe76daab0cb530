"""Makes the settings of an ordinary run from a client's values, and gives each refusal that can precede the queue."""

import math
import threading
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from urllib.parse import urlsplit

import numpy as np

from components.h3.geometry import FPS, PIXELS_PER_ROW, canvas_for
from components.media.audio import stream_audio
from components.media.pictures import load_picture, save_png
from components.media.probe import SoundFile, VideoFile, probe
from components.media.sound import Samples
from components.media.untagged import write_sound
from components.prompts.check import check_prompt
from components.request.canvas import Size, nearest_aspect
from components.request.condition import Remarks
from components.request.continuation import Continuation
from components.request.copies import Copy, Source, keep_copies, link_or_copy, source_of
from components.request.earlier import Earlier, open_earlier
from components.request.film import Film
from components.request.resolve import Request
from components.serving.options import ServerOptions
from components.serving.shapes import Clip, Values, seconds_of
from components.serving.store import KEPT, UPLOAD, Files, with_files
from components.serving.wording import for_clients, without_paths
from components.system.errors import RequestError
from components.system.files import format_bytes, user_path
from pipelines.config.overrides import ROOT, Tree, as_literals, key_of, to_override
from pipelines.config.settings import Settings
from pipelines.planning.placement import plan_memory
from pipelines.planning.plan import Plan
from pipelines.session import Session, build_graph

_LARGEST_CANVAS = 1.07  # times the model's area, since its sides are rounded


class Requests:
    """Checks clients' requests. It plans in a session of its own, so it can answer while a job runs."""

    def __init__(self, server: Settings, options: ServerOptions, folder: Path, device_bytes: int) -> None:
        self.server, self._options, self._device_bytes = server, options, device_bytes
        self._planner, self._planning = Session(), threading.Lock()
        self._paths = [folder, server.run.cache.folder, ROOT, Path.home(), Path.cwd(), *_paths_in(server.values)]

    def settings(self, values: Values) -> Settings:
        """Returns the server's settings with these values. Nothing that a client wrote is parsed as an override."""
        server, choices = self.server, {"pipeline": "generate"}
        changes: Tree = {"pipeline": {"stages": server.written["pipeline"]["stages"]}}
        if server.drew_seed:
            changes["seed"] = "random"
        changes |= as_literals(dict(values))
        if "rewrite" in values:  # A client can only turn it off.
            choices["rewrite"], changes["rewrite"] = "none", {"_target_": None}
        replaced = {"pipeline", *values}
        overrides = [word for word in server.origin.overrides if not {key_of(word), _root_of(word)} & replaced]
        overrides += [to_override(key, value) for key, value in values.items() if value is not None]
        return server.changed(changes, choices, overrides)

    def for_size(self, size: Size) -> Values:
        """Returns the settings for an MP4 of this size. The model draws at it if it can, and otherwise it is scaled."""
        asked, model = self.server.request, self.server.model
        area = max(_LARGEST_CANVAS * model.width * model.height, (asked.width or 0) * (asked.height or 0))
        if not any(side % PIXELS_PER_ROW for side in size) and math.prod(size) <= area:
            return on_canvas(size, size)
        if asked.width and asked.height and all(size):  # The operator's canvas says how much the model may draw.
            return on_canvas(canvas_for(nearest_aspect(size), asked.width, asked.height), size)
        return {"width": None, "height": None, "aspect_ratio": None, "output_size": "{}x{}".format(*size)}

    def resolve(self, settings: Settings) -> Request:
        """Resolves a request, and refuses one that is past the server's limits."""
        asked = settings.request
        # These two are known before any sound is read into memory.
        if isinstance(asked.duration, float | int):
            self._check_length(asked.duration)
        elif asked.duration and asked.soundtrack and (sound := _sound_in(user_path(asked.soundtrack))):
            self._check_length(sound.duration)
        request = settings.resolve_request()
        self._check_length(request.film.frames / FPS)
        window, limit = request.film.window, self._options.max_clip_megapixels
        if window.width * window.height * window.frames > limit * 1e6:
            raise RequestError(
                f"{window.frames} frames of {window.width}x{window.height} are past this server's limit of "
                f"{limit:g} megapixels a clip. Ask for a smaller or shorter one."
            )
        return request

    def _check_length(self, seconds: float) -> None:
        limit = self._options.max_film_seconds
        if seconds > limit:
            raise RequestError(f"{seconds:.0f} seconds are past this server's limit of {limit:g}. Ask for fewer.")

    def plan(self, values: Values) -> Plan:
        """Plans a request, and refuses one that needs a large download or does not fit the memory."""
        settings = self.settings(values)
        request, graph = self.resolve(settings), build_graph(settings)
        with self._planning:
            plan = self._planner.plan(settings, request, graph, offline=True)
        if values.get("references") and (absent := plan.downloads()):
            raise RequestError(
                f"References need {format_bytes(sum(absent.values()))} of the model that this server has not "
                "downloaded, and a client cannot start that. Run one job with references on its command line first."
            )
        plan_memory(plan, graph, self._device_bytes, reuse=True).require_fit()
        return plan

    def check(self, values: Values) -> Clip:
        """Plans a request, and returns what it comes to."""
        plan = self.plan(values)
        request, geometry, schedule = plan.request, plan.request.geometry, plan.transformer.schedule
        references, remarks = request.film.references, request.remarks
        is_checked = plan.settings.model.wants_form and not plan.settings.collaborators["rewrite"]
        findings = check_prompt(request) if is_checked else []
        notes = [note for note in (*remarks.notes, *remarks.warnings, *plan.warnings) if note not in findings]
        return Clip(
            model=str(plan.settings.choices["model"]),
            adapter=str(plan.settings.choices["adapter"]),
            size="{}x{}".format(*request.film.output_size),
            canvas=f"{geometry.width}x{geometry.height}",
            fit=plan.settings.request.fit,
            seconds=seconds_of(geometry.frames),
            num_frames=geometry.frames,
            seed=request.seed,
            num_inference_steps=schedule.steps,
            flow_shift=schedule.video_shift,
            audio_flow_shift=schedule.audio_shift,
            pictures=[key for key in ("first_frame", "last_frame") if plan.settings.values[key]],
            references=[label for some in references for label in some.labels(request.film.windows[0])],
            notes=[self.public(note) for note in notes],
            findings=[self.public(finding) for finding in findings],
        )

    def keep(self, values: Values, files: Files, folder: Path) -> Files:
        """Writes what the job uses of its files into `folder`, without their metadata. Returns the names of those."""
        settings = self.settings(with_files(values, files, folder))
        film = settings.resolve_request().film
        copies = {Path(copy.name).stem: f"{KEPT}/{copy.name}" for copy in film.copies}
        kept: Files = {}
        for key, names in files.items():
            if isinstance(names, list):  # A keyframe's name ends in its time.
                times = ("".join(name.rpartition("@")[1:]) if key == "keyframes" else "" for name in names)
                kept[key] = [copies[f"{key}_{number}"] + time for number, time in enumerate(times, 1)]
            elif key in ("first_frame", "last_frame"):
                kept[key] = f"{KEPT}/{key}.png"
                save_png(folder / KEPT / f"{key}.png", np.array(load_picture(folder / names).image))
            elif f"{key}_1" in copies:  # A song that ended before the new part has no copy.
                kept[key] = copies[f"{key}_1"]
        songs = [sound for sound in film.sounds if f"{KEPT}/{sound.copy_name}" in kept.values()]
        if songs and "continue_from" in files:
            film = _with_whole_earlier(film, earlier_clip(settings))
        film.keep_copies(folder / KEPT)
        for song in songs:
            self._keep_song(song.path, whole_song(folder, song.copy_name))
        return kept

    def _keep_song(self, given: Path, path: Path) -> None:
        """Keeps a song beyond the clip's end, since an extension has no original from which it could play on."""
        sound, source, limit = _sound_in(given), source_of(given), self._options.max_film_seconds + 1
        if sound is None or (not source.is_whole and given.name != path.name):
            return
        if given.name == path.name:
            copy = Copy(path.name, given, source, partial(link_or_copy, given))
        else:
            blocks = _first_samples(sound, round(limit * sound.sample_rate))
            write = partial(write_sound, blocks=blocks, rate=sound.sample_rate, kind="flac")
            copy = Copy(path.name, given, Source(source.digest, sound.duration <= limit), write)
        keep_copies([copy], path.parent)

    def public(self, message: str) -> str:
        """Returns a message as clients may see it: in the API's words, and with no path or address of the server's."""
        if url := self.server.values.get("rewrite.url"):  # An endpoint may name itself in an error.
            address = urlsplit(str(url))
            for secret in (str(url), address.netloc, str(address.hostname)):
                message = message.replace(secret, "(its address)")
        return for_clients(without_paths(message, self._paths))


def on_canvas(canvas: Size, size: Size) -> Values:
    """Returns the settings for an MP4 of `size` that is drawn on this canvas."""
    output_size = None if size == canvas else "{}x{}".format(*size)
    return {"width": canvas[0], "height": canvas[1], "aspect_ratio": None, "output_size": output_size}


def earlier_clip(settings: Settings) -> Earlier:
    """Opens the clip that these settings continue."""
    assert settings.request.continue_from
    return open_earlier(user_path(settings.request.continue_from), settings.request, Remarks())


def whole_song(job_folder: Path, copy_name: str) -> Path:
    """Returns where a job keeps the whole of a sound that it was given. Its copy has only what the clip uses."""
    return job_folder / f"{UPLOAD}{Path(copy_name).stem}" / "song.flac"


def _with_whole_earlier(film: Film, earlier: Earlier) -> Film:
    """Gives the earlier clip back the sounds that a song covers, since they say where that song plays on from."""
    conditions = (replace(one, earlier=earlier) if isinstance(one, Continuation) else one for one in film.conditions)
    return replace(film, conditions=tuple(conditions))


def _root_of(override: str) -> str:
    return key_of(override).partition(".")[0]


def _sound_in(path: Path) -> SoundFile | None:
    media = probe(path)
    sound = media.sound if isinstance(media, VideoFile) else media
    return sound if isinstance(sound, SoundFile) else None


def _first_samples(sound: SoundFile, count: int) -> Iterator[Samples]:
    for block in stream_audio(sound):
        yield block[:, :count]
        count -= block.shape[1]
        if count <= 0:
            return


def _paths_in(value: object) -> Iterator[Path]:
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _paths_in(item)
    elif isinstance(value, str) and "/" in value:
        yield user_path(value)
