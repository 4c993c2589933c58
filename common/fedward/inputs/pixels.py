"""From a picture's file to upright 8-bit RGB."""

import io
import struct
from typing import Any

import numpy as np
from PIL import Image, ImageOps
from PIL.ExifTags import Base as Tag

from fedward.inputs.reader import Unusable
from fedward.inputs.shades import eight_bit, fits, untagged, within
from fedward.study.pictures import Pictures

MAX_PIXELS = 64_000_000
# Pillow raises MemoryError for a very long row, whatever memory is free.
MAX_SIDE = 65_535
_FORMATS = ("JPEG", "PNG", "TIFF")
_TOO_MANY_PIXELS = f"the photograph is above the limit of {MAX_PIXELS // 10**6} megapixels"
_PNG_DEPTH = 24  # the place of the bit depth in the file
_S_MAX_SAMPLE_VALUE = 341
_WHITE_IS_ZERO = 0
# By EXIF orientation. ImageOps.exif_transpose also writes the EXIF back, which fails on odd tags.
_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


def open_dicom(content: bytes, pictures: Pictures) -> Image.Image:
    from fedward.inputs import dicom

    header = dicom.read(io.BytesIO(content), with_pixels=True)
    if "Rows" not in header and header.get("SOPClassUID"):
        raise Unusable("the DICOM file holds no picture")
    _check_size(header.Columns, header.Rows)
    levels, negative = dicom.levels(header, pictures)
    return _shown(Image.fromarray(eight_bit(levels)), invert=negative or pictures.invert)


def open_picture(content: bytes, size: int, pictures: Pictures) -> Image.Image:
    try:
        picture: Image.Image = Image.open(io.BytesIO(content), formats=_FORMATS)
    except Image.DecompressionBombError:
        raise Unusable(_TOO_MANY_PIXELS) from None
    _check_size(picture.width, picture.height)
    picture.draft(None, (size, size))
    tags = dict(getattr(picture, "tag_v2", {}))
    bits = content[_PNG_DEPTH] if picture.format == "PNG" else max(tags.get(Tag.BitsPerSample, [8]))
    negative = tags.get(Tag.PhotometricInterpretation) == _WHITE_IS_ZERO
    orientation = _orientation(picture)
    if bits > 8:
        picture, invert = Image.fromarray(_deep(content, picture, bits, tags, pictures)), negative or pictures.invert
    else:  # Pillow itself turns such a TIFF upright, and makes a negative one positive
        orientation, invert = 1 if tags else orientation, pictures.invert and not negative
    picture = _shown(picture, invert=invert)
    return picture.transpose(_UPRIGHT[orientation]) if orientation in _UPRIGHT else picture


def _orientation(picture: Image.Image) -> Any:
    """EXIF that cannot be parsed is ignored, as viewers ignore it."""
    try:
        return picture.getexif().get(Tag.Orientation)
    except (SyntaxError, ValueError, struct.error):
        return None


def _deep(content: bytes, picture: Image.Image, bits: int, tags: dict[int, Any], pictures: Pictures) -> np.ndarray:
    """A PNG or TIFF of more than 8 bits, as uint8. Of colour, Pillow would keep the high byte alone."""
    import imagecodecs

    if tags:
        values = imagecodecs.tiff_decode(content)
        if values.ndim == 3 and tags.get(Tag.PlanarConfiguration) == 2:
            values = np.moveaxis(values, 0, -1)
        # Some writers put the brightest value in this tag, so only the top of a bit depth is taken for a range.
        top = max(np.ravel(tags.get(Tag.MaxSampleValue) or tags.get(_S_MAX_SAMPLE_VALUE) or 0))
        white = next((2**depth - 1 for depth in (8, 10, 12, 14) if depth == bits or top == 2**depth - 1), None)
    else:
        values = imagecodecs.png_decode(content)
        # The standard scales significant bits up to all 16, and many cameras' programs do not.
        _, tagged, rest = content[: content.index(b"IDAT")].partition(b"sBIT")
        white = 2 ** rest[0] - 1 if tagged and rest[0] <= 14 else None
        if white and not fits(np.atleast_3d(values)[..., 0], white):
            white = 2**16 - 1
    values = np.atleast_3d(values)
    colours, alpha = np.split(values, [3 if values.shape[2] > 2 else 1], axis=2)
    if picture.mode == "CMYK":
        raise Unusable("the photograph is CMYK of more than 8 bits, which is not read")
    levels = within(colours, 0, white) if white else untagged(colours, pictures)
    return eight_bit(np.squeeze(levels * (alpha > 0).all(axis=2, keepdims=True)))


def _shown(picture: Image.Image, *, invert: bool) -> Image.Image:
    """RGB, over black where it is transparent."""
    if picture.has_transparency_data:
        picture = Image.alpha_composite(Image.new("RGBA", picture.size, "black"), picture.convert("RGBA"))
    return ImageOps.invert(picture.convert("RGB")) if invert else picture.convert("RGB")


def central_square(picture: Image.Image, size: int) -> np.ndarray:
    return np.asarray(ImageOps.fit(picture, (size, size), Image.Resampling.BICUBIC))


def _check_size(width: int, height: int) -> None:
    if width * height > MAX_PIXELS:
        raise Unusable(_TOO_MANY_PIXELS)
    if max(width, height) > MAX_SIDE:
        raise Unusable(f"the photograph is above the limit of {MAX_SIDE:,} pixels a side")
