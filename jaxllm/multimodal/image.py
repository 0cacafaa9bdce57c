"""Opens pictures with Pillow, and turns them into what a viewer shows."""

import contextlib
import io
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from jaxllm._utils import request_limits

__all__ = ["convert_image_mode", "rescale_image_size"]

Colour = tuple[int, int, int]
WHITE = 255, 255, 255
# Pillow knows more, but some of those run other programs, as EPS does. HEIF needs a plugin.
FORMATS = "JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "HEIF", "JPEG2000", "PPM", "ICO"
_SIDEWAYS = 5, 6, 7, 8  # EXIF's orientations that swap the sides.


def open_image(data: bytes) -> Image.Image:
    """Reads the header of a file's contents."""
    Image.init()
    known = [name for name in FORMATS if name in Image.OPEN]
    try:
        return Image.open(io.BytesIO(data), formats=known)
    except UnidentifiedImageError:
        raise ValueError(f"It is damaged, or in none of the formats {', '.join(known)}.") from None


def check_size(width: int, height: int) -> None:
    most, ratio = request_limits.PICTURE_PIXELS, request_limits.PICTURE_RATIO
    if not 0 < width * height <= most:
        raise ValueError(
            f"It is {width} by {height}, and may have 1 to {most:,} pixels. Resize it."
        )
    if max(width, height) > ratio * min(width, height):
        raise ValueError(
            f"It is {width} by {height}, and one side may be {ratio} times the other. Crop it."
        )


def checked_size(image: Image.Image) -> tuple[int, int]:
    """Decodes a newly opened picture to find any damage. Returns its upright height and width.

    A JPEG is decoded at an eighth of its size, so the image is of no use afterwards.
    """
    check_size(*(size := image.size))
    image.draft(None, (1, 1))
    image.load()
    if image.mode == "F":
        from_array(np.asarray(image))
    return size if image.getexif().get(ExifTags.Base.Orientation) in _SIDEWAYS else size[::-1]


def as_shown(image: Image.Image, background: Colour = WHITE) -> Image.Image:
    """Returns a picture upright and in RGB. It may be the same object."""
    image.load()  # A TIFF is turned upright here.
    if image.getexif().get(ExifTags.Base.Orientation, 1) != 1:
        image = ImageOps.exif_transpose(image)
    return convert_image_mode(image, "RGB", background)


def convert_image_mode(
    image: Image.Image, to_mode: str, background_color: Colour = WHITE
) -> Image.Image:
    """Converts as a viewer would: it scales 16 bits, and lays what is transparent on a colour."""
    if image.mode.startswith(("I", "F")) and image.mode != to_mode:
        values, clear = np.asarray(image), image.info.get("transparency")
        image = from_array(values if image.mode == "F" else values.clip(0, 65535).astype(np.uint16))
        if clear is not None:
            image.putalpha(Image.fromarray(values != clear))
    if to_mode == "RGB" and image.mode == "CMYK" and (profile := image.info.get("icc_profile")):
        from PIL import ImageCms  # Inks look as their profile says, which is far from a formula.

        profiles = io.BytesIO(profile), ImageCms.createProfile("sRGB")
        with contextlib.suppress(ImageCms.PyCMSError):  # A viewer ignores a bad profile too.
            image = ImageCms.profileToProfile(image, *profiles, outputMode="RGB") or image
    if to_mode == "RGB" and image.has_transparency_data:
        ground = Image.new("RGBA", image.size, tuple(background_color))
        image = Image.alpha_composite(ground, image.convert("RGBA"))
    return image if image.mode == to_mode else image.convert(to_mode)


def from_array(array: NDArray[Any]) -> Image.Image:
    """Reads [height, width], with 1, 3 or 4 channels either last or first."""
    if array.ndim == 3 and array.shape[2] not in (1, 3, 4) and array.shape[0] in (1, 3, 4):
        array = array.transpose(1, 2, 0)
    if array.ndim not in (2, 3) or array.shape[2:] not in ((), (1,), (3,), (4,)):
        raise ValueError(f"It has the shape {array.shape}. Give [height, width, channels].")
    check_size(*array.shape[1::-1])
    if array.dtype != np.uint8:
        is_16_bit = array.dtype.kind == "u" and array.itemsize == 2
        white = 65535 if is_16_bit else 255 if array.dtype.kind in "iu" else 1
        if not 0 <= array.min() <= array.max() <= white:
            raise ValueError(
                f"It has {array.dtype} values from {array.min():g} to {array.max():g}, where black "
                f"is 0 and white is {white}. Scale them, or give uint8."
            )
        array = np.rint(array.astype(np.float32) * (255 / white)).astype(np.uint8)
    return Image.fromarray(array[..., 0] if array.shape[2:] == (1,) else array)


def rescale_image_size(image: Image.Image, size_factor: float) -> Image.Image:
    return image.resize((int(image.width * size_factor), int(image.height * size_factor)))
