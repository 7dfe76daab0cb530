"""Converts any decoded picture to opaque 8-bit sRGB."""

import io
from collections.abc import Callable

import numpy as np
from PIL import ExifTags, Image, ImageCms, ImageFilter, TiffImagePlugin

from components.media.hdr import ToneMapper, is_hdr, is_srgb

ON_WHITE = "has transparent areas, which were composited on white."

_DISPLAY_P3_PRIMARIES = 12  # ITU-T H.273
_LINEAR_P3_TO_SRGB = np.array([[1.22494, -0.22494, 0.0], [-0.04206, 1.04206, 0.0], [-0.01964, -0.07864, 1.09827]])
_TABLE_STEPS = 52

# Values of a TIFF's tags.
_UNSIGNED, _SIGNED, _FLOAT = 1, 2, 3
_WHITE_IS_ZERO = 0


class UnknownColours(Exception):
    """A picture does not say what its numbers mean. The message goes on from the file's name."""


def to_srgb(image: Image.Image, warn: Callable[[str], None]) -> Image.Image:
    """Converts the colours to sRGB, and puts transparent areas on white."""
    alpha = _alpha(image)
    colours = _convert_colours(_without_alpha(image, warn))
    if alpha is None or alpha.getextrema() == (255, 255):
        return colours
    warn(ON_WHITE)
    return on_white(colours, alpha)


def on_white(colours: Image.Image, alpha: Image.Image) -> Image.Image:
    return Image.composite(colours, Image.new("RGB", colours.size, "white"), alpha)


def _alpha(image: Image.Image) -> Image.Image | None:
    if not image.has_transparency_data:
        return None
    if _is_deep_grey(image):
        return Image.fromarray(np.asarray(image) != image.info["transparency"]).convert("L")
    return (image if "A" in image.getbands() else image.convert("RGBA")).getchannel("A")


def _is_deep_grey(image: Image.Image) -> bool:
    """Says whether the picture is grey with more than 8 bits."""
    return image.mode.startswith(("I", "F"))


def _without_alpha(image: Image.Image, warn: Callable[[str], None]) -> Image.Image:
    """Returns the colours alone, in one of the modes that a profile can describe: L, RGB or CMYK."""
    if image.mode in ("L", "RGB", "CMYK"):
        return image
    if _is_deep_grey(image):
        return _to_eight_bits(image, warn)
    if image.mode in ("1", "LA"):
        return image.convert("L")
    if image.mode == "P":
        image = image.convert("RGBA")  # Pillow warns if a transparent palette goes straight to RGB
    return image.convert("RGB")


def _to_eight_bits(grey: Image.Image, warn: Callable[[str], None]) -> Image.Image:
    """Scales deep grey to 8 bits. Pillow's conversion clips at 255 instead, which turns a 16-bit scan white."""
    full_scale, white_is_zero = _grey_scale(grey)
    stored = np.asarray(grey)
    if full_scale == 2**32 - 1:
        stored = stored.view(np.uint32)  # Pillow has only signed 32-bit integers
    levels = np.nan_to_num(stored.astype(np.float32), copy=False)
    if full_scale > 65535 >= levels.max():
        full_scale = 65535  # many programs widen 16-bit levels to 32 bits without scaling them
    levels *= 255 / full_scale
    if levels.min() < -1 or levels.max() > 256:
        raise UnknownColours(f"has levels outside 0 to {full_scale:,}. Save it with 8 or 16 bits.")
    if 0 < levels.max() < 16:
        warn(f"uses only the lowest sixteenth of its levels, 0 to {full_scale:,}. Stretch them if it looks blank.")
    if white_is_zero:
        np.subtract(255, levels, out=levels)
    scaled = Image.fromarray(levels.clip(0, 255, out=levels).round(out=levels).astype(np.uint8))
    scaled.info = grey.info
    return scaled


def _grey_scale(grey: Image.Image) -> tuple[int, bool]:
    """Returns the highest level of a deep grey picture, and whether level zero is white.

    Above 8 bits, Pillow hands over a TIFF's stored numbers, and only its tags say what they mean.
    """
    if not isinstance(grey, TiffImagePlugin.TiffImageFile):
        return (1 if grey.mode == "F" else 65535), False
    bits = grey.tag_v2[ExifTags.Base.BitsPerSample][0]
    sample_format = grey.tag_v2.get(ExifTags.Base.SampleFormat, (_UNSIGNED,))[0]
    full_scales = {_UNSIGNED: 2**bits - 1, _SIGNED: 2 ** (bits - 1) - 1, _FLOAT: 1}
    return full_scales[sample_format], grey.tag_v2.get(ExifTags.Base.PhotometricInterpretation) == _WHITE_IS_ZERO


def _convert_colours(image: Image.Image) -> Image.Image:
    """Converts to sRGB by the embedded profile, or else by the colour space that the file names by number."""
    colour_space = image.info.get("nclx_profile") or {}
    primaries, transfer = colour_space.get("color_primaries", 1), colour_space.get("transfer_characteristics", 1)
    if image.info.get("icc_profile") and not is_hdr(transfer):  # a profile cannot describe HDR
        try:
            return _apply_profile(image, image.info["icc_profile"])
        except (ImageCms.PyCMSError, OSError, TypeError) as error:
            raise UnknownColours("has a damaged colour profile. Export it again as sRGB.") from error
    if image.mode != "RGB":
        image = image.convert("RGB")
    if is_srgb(primaries, transfer):
        return image
    if primaries == _DISPLAY_P3_PRIMARIES and not is_hdr(transfer):
        return image.filter(_display_p3_table())
    return Image.fromarray(ToneMapper(*image.size, primaries, transfer)(np.asarray(image) * np.uint16(257)))


def _apply_profile(image: Image.Image, profile: bytes) -> Image.Image:
    source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
    profile_mode = {"GRAY": "L", "RGB": "RGB", "CMYK": "CMYK"}.get(source.profile.xcolor_space.strip())
    if image.mode == "L" and profile_mode == "RGB":
        image = image.convert("RGB")
    if image.mode != profile_mode:
        return image.convert("RGB")  # a converter left the profile of other channels behind, and viewers ignore it
    transform = ImageCms.buildTransform(source, ImageCms.createProfile("sRGB"), image.mode, "RGB")
    return transform.apply(image)


def _display_p3_table() -> ImageFilter.Color3DLUT:
    """Builds the look-up table from Display P3 to sRGB."""
    levels = np.linspace(0, 1, _TABLE_STEPS)
    linear = np.where(levels <= 0.04045, levels / 12.92, ((levels + 0.055) / 1.055) ** 2.4)
    blue, green, red = np.meshgrid(linear, linear, linear, indexing="ij")
    srgb = (np.stack([red, green, blue], axis=-1) @ _LINEAR_P3_TO_SRGB.T).clip(0, 1)
    encoded = np.where(srgb <= 0.0031308, srgb * 12.92, 1.055 * srgb ** (1 / 2.4) - 0.055)
    return ImageFilter.Color3DLUT(_TABLE_STEPS, encoded.astype(np.float32))
