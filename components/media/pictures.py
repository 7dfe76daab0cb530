"""Photos as phones and scanners save them, turned into pixels of the canvas's size."""

import re
import struct
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np
import pillow_heif
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageFile, UnidentifiedImageError

from components.errors import RequestError, ResourceError
from components.files import atomic
from components.media.colour import to_srgb

MAX_PICTURE_PIXELS = 256_000_000
MAX_PICTURE_SIDE = 65_535

# Raster formats only: Pillow would hand an EPS file to Ghostscript.
_FORMATS = ("JPEG", "PNG", "WEBP", "AVIF", "HEIF", "TIFF", "BMP", "GIF", "PPM")
_UPRIGHT_BY_ORIENTATION = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_MAX_CANVASES_BEFORE_CROP = 16
_LANCZOS = Image.Resampling.LANCZOS

Fit = Literal["crop", "pad", "stretch"]


@dataclass(frozen=True)
class Picture:
    image: Image.Image  # upright, 8-bit sRGB, without metadata
    warnings: tuple[str, ...]


def load_picture(path: Path) -> Picture:
    """Decode a picture, recognised by its content and not by its name."""
    remarks: list[str] = []
    with _refusals(path), _decoder_settings() as complaints, _open(path) as source:
        # A phone's JPEG is often an MPO, whose further frames are depth or gain maps.
        if source.format != "MPO" and getattr(source, "is_animated", False):
            remarks.append("holds several frames; only the first is used.")
        source.load()
        turn = _UPRIGHT_BY_ORIENTATION.get(_orientation(source, remarks.append))
        image = to_srgb(source, remarks.append)
        image = image.copy() if turn is None else image.transpose(turn)
    image.info = {}
    remarks += [f"was read despite a fault: {complaint.message}" for complaint in complaints]
    return Picture(image, tuple(f"{path} {remark}" for remark in dict.fromkeys(remarks)))


def fit_picture(image: Image.Image, width: int, height: int, fit: Fit) -> tuple[NDArray[np.uint8], str | None]:
    """The picture at exactly the canvas's size, and an announcement if it had to change shape."""
    scales = (width / image.width, height / image.height)
    scale = min(scales) if fit == "pad" else max(scales)
    scaled = (max(1, round(image.width * scale)), max(1, round(image.height * scale)))
    canvas = (width, height)
    if scaled == canvas:
        return np.array(image.resize(canvas, _LANCZOS)), None

    share = min(scales) / max(scales)
    match fit:
        case "crop":
            fitted = _crop(image, scaled, canvas)
            change = f"cropped to its central {share:.0%} (fit=pad keeps all of it)"
        case "pad":
            fitted = Image.new("RGB", canvas, "black")
            fitted.paste(image.resize(scaled, _LANCZOS), ((width - scaled[0]) // 2, (height - scaled[1]) // 2))
            change = "padded with black bars"
        case "stretch":
            fitted = image.resize(canvas, _LANCZOS)
            change = f"stretched by {1 / share - 1:.0%}"
    announcement = f"The {image.width}x{image.height} picture was {change} to fit the {width}x{height} canvas."
    return np.array(fitted), announcement


def save_png(path: Path, pixels: NDArray[np.uint8]) -> None:
    with atomic(path) as partial:
        Image.fromarray(pixels).save(partial, format="PNG", compress_level=1)


def _orientation(image: Image.Image, warn: Callable[[str], None]) -> int:
    try:
        return int(image.getexif().get(ExifTags.Base.Orientation, 1))
    except (SyntaxError, ValueError, TypeError, struct.error):
        warn("has damaged EXIF data, so it was not turned upright.")
        return 1


def _crop(image: Image.Image, scaled: tuple[int, int], canvas: tuple[int, int]) -> Image.Image:
    """Scale, then cut out the middle, as diffusers does."""
    left, top = (scaled[0] - canvas[0]) // 2, (scaled[1] - canvas[1]) // 2
    right, bottom = left + canvas[0], top + canvas[1]
    if scaled[0] * scaled[1] <= _MAX_CANVASES_BEFORE_CROP * canvas[0] * canvas[1]:
        return image.resize(scaled, _LANCZOS).crop((left, top, right, bottom))
    # A thin strip would scale to gigabytes. Sampling only the kept part gives the same pixels, up to rounding.
    x_step, y_step = image.width / scaled[0], image.height / scaled[1]
    return image.resize(canvas, _LANCZOS, box=(left * x_step, top * y_step, right * x_step, bottom * y_step))


@contextmanager
def _open(path: Path) -> Iterator[ImageFile.ImageFile]:
    """Read the header alone."""
    if not path.is_file():
        cause = "is a folder" if path.is_dir() else "is not a regular file" if path.exists() else "does not exist"
        raise RequestError(f"{path} {cause}. Give the path of a picture file.")
    with path.open("rb") as file:
        header = file.read(4096)
        if not header:
            raise RequestError(f"{path} is empty. Copy or export the picture again.")
        with Image.open(file, formats=_FORMATS) as image:
            if max(image.size) > MAX_PICTURE_SIDE:
                raise Image.DecompressionBombError
            # Pillow does not report the colour space that an AVIF file names, as pillow-heif does for HEIC.
            if image.format == "AVIF" and (box := re.search(rb"colrnclx\0(.)\0(.)", header, re.DOTALL)):
                image.info["nclx_profile"] = {"color_primaries": ord(box[1]), "transfer_characteristics": ord(box[2])}
            yield image


@contextmanager
def _decoder_settings() -> Iterator[list[warnings.WarningMessage]]:
    """Put our pixel limit in place of Pillow's, which is below a phone's 200 megapixels, and collect its warnings."""
    pillow_heif.register_heif_opener()
    pillow_limit, Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS, MAX_PICTURE_PIXELS
    try:
        with warnings.catch_warnings(record=True) as complaints:
            warnings.simplefilter("ignore")
            warnings.simplefilter("always", UserWarning)
            warnings.simplefilter("error", Image.DecompressionBombWarning)
            yield complaints
    finally:
        Image.MAX_IMAGE_PIXELS = pillow_limit


@contextmanager
def _refusals(path: Path) -> Iterator[None]:
    try:
        yield
    except RequestError:
        raise
    except (Image.DecompressionBombError, Image.DecompressionBombWarning) as error:
        raise RequestError(
            f"{path} is larger than the limit of {MAX_PICTURE_PIXELS // 10**6} megapixels "
            f"and {MAX_PICTURE_SIDE:,} pixels a side. Scale it down."
        ) from error
    except UnidentifiedImageError as error:
        raise RequestError(
            f"{path} is not a picture in a known format, or its header is damaged. "
            "Save it as JPEG, PNG, HEIC, WebP, AVIF or TIFF."
        ) from error
    except PermissionError as error:
        raise RequestError(f"Cannot read {path}: {error.strerror}. Check its permissions.") from error
    except MemoryError as error:
        raise ResourceError(f"There is not enough memory to decode {path}. Scale it down.") from error
    except Exception as error:  # each decoder has its own exceptions for damaged data
        cause = " ".join(str(error).split())
        raise RequestError(f"{path} is truncated or damaged ({cause}). Copy or export the picture again.") from error
