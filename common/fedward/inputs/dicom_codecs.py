"""A pydicom plugin that decodes lossless JPEG, JPEG-LS and JPEG 2000 with imagecodecs (BSD licence).

pydicom's usual plugin for lossless JPEG, pylibjpeg-libjpeg, is under the GPL.
"""

import imagecodecs
import numpy as np
from pydicom import uid
from pydicom.pixels import get_decoder
from pydicom.pixels.decoders.base import DecodeRunner

PLUGIN = "imagecodecs"
SYNTAXES = (
    *(uid.JPEGExtended12Bit, uid.JPEGLossless, uid.JPEGLosslessSV1, uid.JPEGLSLossless, uid.JPEGLSNearLossless),
    *(uid.JPEG2000Lossless, uid.JPEG2000, uid.HTJ2KLossless, uid.HTJ2KLosslessRPCL, uid.HTJ2K),
)


def is_available(syntax: str) -> bool:
    return syntax in SYNTAXES


def decode_frame(frame: bytes, runner: DecodeRunner) -> bytes:
    """Each decoder is given its output, so a frame that claims to be larger than the header says is refused."""
    shape = (runner.rows, runner.columns, runner.samples_per_pixel)[: 3 if runner.samples_per_pixel > 1 else 2]
    precision = runner.get_option("j2k_precision") or runner.get_option("jls_precision") or runner.bits_stored
    kind, size = "i" if runner.get_option("j2k_is_signed") else "u", 1 if precision <= 8 else 2
    values = np.zeros(shape, f"{kind}{size}")
    if runner.transfer_syntax in uid.JPEGLSTransferSyntaxes:
        values = imagecodecs.jpegls_decode(frame, out=values)
    elif runner.transfer_syntax in uid.JPEG2000TransferSyntaxes:
        imagecodecs.jpeg2k_decode(frame, planar=False, out=values)
        if runner.photometric_interpretation in ("YBR_ICT", "YBR_RCT"):
            runner.set_option("photometric_interpretation", "RGB")
    else:  # the components stay as they are stored: pydicom converts them, by the header
        stored = "RGB" if runner.samples_per_pixel > 1 else "GRAYSCALE"
        imagecodecs.jpeg8_decode(frame, colorspace=stored, outcolorspace=stored, out=values)
    runner.set_option("bits_allocated", 8 * size)
    runner.set_option("planar_configuration", 0)
    return values.tobytes()


for _syntax in SYNTAXES:
    get_decoder(_syntax).add_plugin(PLUGIN, (__name__, "decode_frame"))
