"""From a picture's stored values to 8 bits. Its range comes from its tags or the mapping, never from its pixels."""

import numpy as np

from fedward.inputs.embedded import Ambiguous
from fedward.inputs.reader import Unusable
from fedward.study.pictures import Pictures

# This part of the values decides whether a range fits, so that a hot pixel or a caption does not.
_FEW = 0.01


def within(values: np.ndarray, black: float, white: float) -> np.ndarray:
    """0 is black and 1 is white."""
    return (values.astype(np.float32) - black) / (white - black)


def fits(values: np.ndarray, white: float) -> bool:
    return bool(np.mean(values > white) < _FEW)


def untagged(values: np.ndarray, pictures: Pictures) -> np.ndarray:
    """For a file that gives only its type of number. Cameras put 10, 12 or 14 bits in 16 without saying so.

    The pixels can show that a range is wrong or in doubt, and then the picture is not read. They never choose one.
    """
    if pictures.range:
        black, white = pictures.range
        if np.mean(values > white + (white - black)) > _FEW:
            raise Unusable("the photograph's values go far beyond the mapping's pictures.range")
        return within(values, black, white)
    if values.dtype.kind == "f":
        black, white, sure = 0, 1, fits(np.abs(values), 1)
    else:
        black, white = np.iinfo(values.dtype).min, np.iinfo(values.dtype).max
        sure = not fits(np.abs(values.astype(np.float32)), white / 4)
    if not sure and np.ptp(values):
        raise Ambiguous(
            f"no tag says which of its {8 * values.itemsize}-bit values is white. State the camera's range in the "
            "mapping: `pictures: {range: [0, 4095]}` for 12 bits, 1023 for 10, 16383 for 14, or 65535 for 16"
        )
    return within(values, black, white)


def eight_bit(levels: np.ndarray) -> np.ndarray:
    return np.rint(np.clip(np.nan_to_num(levels), 0, 1) * 255).astype(np.uint8)
