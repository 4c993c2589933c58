"""From a path in a table to 8-bit RGB pixels: JPEG, PNG, TIFF and DICOM, within limits, never outside the folder."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PureWindowsPath

import numpy as np

from fedward.inputs.reader import Unusable
from fedward.study.pictures import Pictures

MAX_PHOTOGRAPH_BYTES = 256 * 2**20
_OUTSIDE = "the path leads outside the data folder"
_UNSAID = Pictures()


def locate(folder: Path, written: str) -> Path:
    """The file that a table names, with every link followed."""
    if not written:
        raise Unusable("the path is empty")
    try:
        path = (folder / written.replace("\\", "/")).resolve()
        # On Linux, C:/x would pass for a relative path.
        if not path.is_relative_to(folder.resolve()) or (PureWindowsPath(written).drive and not path.exists()):
            raise Unusable(_OUTSIDE)
        if path.is_file():
            return path
    except (OSError, ValueError, RuntimeError):  # too long, a null byte, a loop of links
        pass
    raise Unusable("the photograph does not exist")


def read_photograph(path: Path) -> bytes:
    try:
        if path.stat().st_size > MAX_PHOTOGRAPH_BYTES:
            raise Unusable(f"the photograph is above the limit of {MAX_PHOTOGRAPH_BYTES // 2**20} MB")
        return path.read_bytes()
    except OSError as error:
        raise Unusable(f"the photograph cannot be opened ({error.strerror})") from None


def is_dicom(start: bytes) -> bool:
    """By its mark or, with no preamble, by a first tag of group 2 or 8."""
    return b"DICM" in (start[128:132], start[:4]) or start[:2] in (b"\2\0", b"\10\0", b"\0\10")


@contextmanager
def decoding() -> Iterator[None]:
    """Whatever goes wrong with a file makes it Unusable."""
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except (Unusable, ImportError, MemoryError):
        raise
    except Exception:  # decoders raise many types on a damaged file
        raise Unusable("the photograph is damaged, or is not JPEG, PNG, TIFF or DICOM") from None


def decode(content: bytes, size: int, pictures: Pictures = _UNSAID) -> np.ndarray:
    """The upright central square, as uint8 [size, size, 3]. The format is told from the content, not the name."""
    from fedward.inputs.pixels import central_square, open_dicom, open_picture

    with decoding():
        picture = open_dicom(content, pictures) if is_dicom(content) else open_picture(content, size, pictures)
        pixels = central_square(picture, size)
    if (pixels == pixels[0, 0]).all():
        raise Unusable("the photograph is blank")
    return pixels
