"""A DICOM file: whose it is, of which eye and kind of scan, and its pixels as a viewer shows them (PS3.3, C.11)."""

import io
import zlib
from typing import BinaryIO

import numpy as np
from pydicom import Dataset, filereader, pixels, uid
from pydicom.multival import MultiValue

from fedward.inputs import dicom_codecs
from fedward.inputs.reader import Unusable
from fedward.inputs.shades import untagged, within
from fedward.study.pictures import Pictures

MAX_INFLATED_BYTES = 256 * 2**20
# What programs that anonymise leave in place of an id.
_NOBODY = {"", "anon", "anonymous", "anonymized", "anonymised", "unknown", "none", "removed"}
# Ophthalmic photographs that are no colour photographs, by the fourth value of ImageType.
_DYES = {"FA", "ICG", "FAF", "AF"}
_SYNTAXES = {
    (True, True): uid.ImplicitVRLittleEndian,
    (False, True): uid.ExplicitVRLittleEndian,
    (False, False): uid.ExplicitVRBigEndian,
}


def read(file: BinaryIO, *, with_pixels: bool) -> Dataset:
    """The preamble and the file's meta information may be absent, as in a copy of what a PACS received."""
    start = file.read(132)
    file.seek(132 if start[128:] == b"DICM" else 4 if start[:4] == b"DICM" else 0)
    body = file.tell()
    meta = filereader.read_dataset(file, False, True, stop_when=lambda tag, *_: tag.group != 2)
    if meta.get("TransferSyntaxUID") == uid.DeflatedExplicitVRLittleEndian:  # pydicom inflates it whole
        inflater = zlib.decompressobj(-zlib.MAX_WBITS)
        if len(inflater.decompress(file.read(), MAX_INFLATED_BYTES + 1)) > MAX_INFLATED_BYTES:
            raise Unusable(f"the photograph unpacks to more than the limit of {MAX_INFLATED_BYTES // 2**20} MB")
    file.seek(0)
    if body == 4:
        file = io.BytesIO(bytes(128) + file.read())
    header = filereader.dcmread(file, force=True, stop_before_pixels=not with_pixels)
    if not header.file_meta.get("TransferSyntaxUID"):
        implicit, little = header.original_encoding
        header.file_meta.TransferSyntaxUID = _SYNTAXES[bool(implicit), bool(little)]
    return header


def values_of(header: Dataset, keyword: str) -> list[str]:
    value = header.get(keyword)
    return [str(each).strip() for each in (value if isinstance(value, MultiValue) else [value]) if each is not None]


def patient_ids(header: Dataset, pictures: Pictures) -> list[str]:
    found = values_of(header, pictures.patient_tag) if pictures.patient_tag else []
    return [id_ for id_ in found if id_.lower() not in _NOBODY]


def side(header: Dataset) -> str:
    """R, L, B for both, or "" if the file does not say."""
    found = values_of(header, "ImageLaterality") + values_of(_group(header, "FrameAnatomySequence"), "FrameLaterality")
    return next((code for code in map(str.upper, found + values_of(header, "Laterality")) if code in {*"RLB"}), "")


def scan(header: Dataset) -> str:
    """The Modality code or, for an angiogram or autofluorescence, the code of that. "" if the file does not say."""
    modality, kind = "".join(values_of(header, "Modality")).upper(), "".join(values_of(header, "ImageType")[3:4])
    return kind.upper() if modality == "OP" and kind.upper() in _DYES else modality


def levels(header: Dataset, pictures: Pictures) -> tuple[np.ndarray, bool]:
    """The first frame from 0 to 1, and whether 0 is white."""
    syntax = header.file_meta.TransferSyntaxUID
    try:
        pixels.get_decoder(syntax)
    except NotImplementedError:
        raise Unusable(f"the photograph is DICOM in {syntax.name}, which is not read") from None
    plugin = dicom_codecs.PLUGIN if syntax in dicom_codecs.SYNTAXES else ""
    values, interpretation = (
        pixels.pixel_array(header, index=0, decoding_plugin=plugin),
        header.PhotometricInterpretation,
    )
    if interpretation == "PALETTE COLOR":
        values = pixels.apply_color_lut(values, header)
        return within(values, 0, np.iinfo(values.dtype).max), False
    if not interpretation.startswith("MONOCHROME"):
        return _by_bits(values, header, pictures), False
    negative = interpretation == "MONOCHROME1" or header.get("PresentationLUTShape") == "INVERSE"
    return _grey(values, header, pictures), negative


def _grey(values: np.ndarray, header: Dataset, pictures: Pictures) -> np.ndarray:
    """The rescale, and then the first window or look-up table."""
    for name in ("PixelValueTransformationSequence", "FrameVOILUTSequence"):
        header.update(_group(header, name))
    for keyword in ("RescaleSlope", "RescaleIntercept", "VOILUTFunction"):
        if keyword in header and not header.get(keyword):
            delattr(header, keyword)
    header.RescaleSlope, header.RescaleIntercept = header.get("RescaleSlope", 1), header.get("RescaleIntercept", 0)
    if values_of(header, "WindowCenter") and any(float(width) > 0 for width in values_of(header, "WindowWidth")[:1]):
        black, white = pixels.apply_windowing(np.array([-np.inf, np.inf]), header)
        return within(pixels.apply_windowing(pixels.apply_modality_lut(values, header), header), black, white)
    if tables := header.get("VOILUTSequence") or header.get("ModalityLUTSequence"):
        shown = pixels.apply_modality_lut(values, header)
        if header.get("VOILUTSequence"):
            first, data = tables[0].LUTDescriptor[1], tables[0].LUTData
            # pydicom's apply_voi keeps each position in the output's type, so a long table of 8 bits would wrap round.
            table = np.frombuffer(data, "<u2") if isinstance(data, bytes) else np.array(data)
            shown = table[np.clip(np.rint(shown - float(first)), 0, len(table) - 1).astype(int)]
        return within(shown, 0, 2 ** tables[0].LUTDescriptor[2] - 1)
    found = _by_bits(values, header, pictures)
    return found if header.RescaleSlope > 0 else 1 - found


def _by_bits(values: np.ndarray, header: Dataset, pictures: Pictures) -> np.ndarray:
    """A BitsStored of 16 says no more than the type of number does."""
    bits = header.get("BitsStored", 32)
    if bits >= 16:
        return untagged(values, pictures)
    black = -(2 ** (bits - 1)) if header.PixelRepresentation else 0
    return within(values, black, black + 2**bits - 1)


def _group(header: Dataset, name: str) -> Dataset:
    """An enhanced file keeps some tags in functional groups: its first frame's, or those that all frames share."""
    for groups in ("PerFrameFunctionalGroupsSequence", "SharedFunctionalGroupsSequence"):
        if header.get(groups) and (found := header[groups][0].get(name)):
            return found[0]
    return Dataset()
