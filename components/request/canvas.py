"""This module chooses the picture's size. What the user leaves open comes from the first picture or the model."""

import math
import re
from dataclasses import replace

from components.h3.geometry import MAX_ASPECT, Geometry, canvas_for, nearest_side
from components.request.settings import RequestSettings
from components.system.errors import RequestError
from components.weights.model import ModelSettings

Size = tuple[int, int]  # a width and a height


def with_default_canvas(asked: RequestSettings, model: ModelSettings, default: Size) -> RequestSettings:
    """Fills in the canvas or its aspect where no picture is to decide them."""
    is_open = asked.aspect_ratio is None and None in (asked.width, asked.height)
    # A model that was trained on one length, as the bundled ones were, has also seen only one canvas.
    knows_one_canvas = model.trained_frames[0] == model.trained_frames[1]
    if is_open and knows_one_canvas and asked.width is None and asked.height is None:
        return replace(asked, width=default[0], height=default[1])
    if is_open and asked.output_sides:
        return replace(asked, aspect_ratio=nearest_aspect(asked.output_sides))
    return asked


def visible_part(canvas: Size, output: Size) -> Size:
    """Returns the size of the canvas's middle that has the output's aspect, which is what the MP4 shows."""
    scale = min(canvas[0] / output[0], canvas[1] / output[1])
    width, height = (max(2, 2 * round(side * scale / 2)) for side in output)
    return width, height


def crop_notes(canvas: Size, output: Size) -> list[str]:
    """Says how much of the canvas the MP4 shows, if it loses more than the rounding of a canvas's sides explains."""
    share = math.prod(visible_part(canvas, output)) / math.prod(canvas)
    if share > 0.95:
        return []
    return [
        f"The {output[0]}x{output[1]} MP4 shows only the central {share:.0%} of the {canvas[0]}x{canvas[1]} canvas. "
        "To see all of it, give output_size and the canvas the same aspect."
    ]


def choose_canvas(asked: RequestSettings, picture: Size | None, default: Size) -> Size:
    """Returns the canvas. An open aspect follows `picture`, or else the default, and an open area the default."""
    if asked.width is not None and asked.height is not None:
        return asked.width, asked.height
    if asked.aspect_ratio is not None and asked.aspect_ratio != "auto":
        aspect = _parse_aspect(asked.aspect_ratio)
    else:
        aspect = nearest_aspect(picture or default)
    if asked.width is not None:
        return asked.width, nearest_side(asked.width / aspect)
    if asked.height is not None:
        return nearest_side(asked.height * aspect), asked.height
    return canvas_for(aspect, *default)


def nearest_aspect(size: Size) -> float:
    """Returns the size's aspect ratio, or for a panorama the widest that the model takes."""
    width, height = size
    return min(max(width / height, 1 / MAX_ASPECT), MAX_ASPECT)


def untrained_size_warnings(geometry: Geometry, model: ModelSettings) -> list[str]:
    shortest, longest = model.trained_frames
    warnings = []
    if not shortest <= geometry.frames <= longest:
        trained = f"{shortest} to {longest}" if shortest < longest else shortest
        way_out = " For a longer clip, give duration or windows=N." if geometry.frames > longest else ""
        warnings.append(
            f"The model was trained on {trained} frames, not {geometry.frames}; expect poorer results.{way_out}"
        )
    sides = geometry.width, geometry.height
    share_of_trained_area = math.prod(sides) / (model.width * model.height)
    # Rounding each side to 32 can take a default canvas a little past the trained area.
    if not 0.125 <= share_of_trained_area <= 1.07 or max(sides) > MAX_ASPECT * min(sides):
        warnings.append(
            f"{geometry.width}x{geometry.height} is far from the {model.width}x{model.height} that the model was "
            "trained on; expect poorer results."
        )
    return warnings


def _parse_aspect(given: str | float) -> float:
    try:
        width, *height = re.split("[:/x]", str(given), maxsplit=1)
        aspect = float(width) / float(height[0] if height else 1)
    except (ValueError, ArithmeticError):
        aspect = math.nan
    if not 1 / MAX_ASPECT <= aspect <= MAX_ASPECT:
        raise RequestError(f"aspect_ratio must be from 1:{MAX_ASPECT} to {MAX_ASPECT}:1, such as 16:9, not {given}.")
    return aspect
