"""Photographs as hospitals save them, and paths that must not be followed."""

import io
import zlib

import imagecodecs
import numpy as np
import pydicom
import pytest
from PIL import Image
from pydicom import uid
from pydicom.encaps import encapsulate

from fedward.diseases.glaucoma.discs import draw_disc
from fedward.errors import FedwardError
from fedward.inputs import dicom as dicom_files
from fedward.inputs import photographs
from fedward.inputs.embedded import Ambiguous
from fedward.inputs.modalities import read_modality
from fedward.inputs.photographs import decode
from fedward.inputs.reader import Unusable
from fedward.study.load import load_study
from fedward.study.mapping import Mapping
from fedward.study.modalities import Modalities
from fedward.study.pictures import Pictures

COLOUR = draw_disc(np.random.default_rng(0), 0.5, poor=False)
GREY = COLOUR[..., 0]
GREY_12, COLOUR_12 = (np.rint(pixels / 255 * 4095).astype(np.uint16) for pixels in (GREY, COLOUR))


def saved(pixels, form, **options):
    Image.fromarray(pixels).save(buffer := io.BytesIO(), form, **options)
    return buffer.getvalue()


def dicom(pixels, interpretation, bits, syntax=uid.ExplicitVRLittleEndian, encode=None, **tags):
    header = pydicom.Dataset()
    header.SOPClassUID = pydicom.uid.OphthalmicPhotography8BitImageStorage
    header.set_pixel_data(pixels, interpretation, bits)
    header.file_meta.TransferSyntaxUID = syntax
    if encode:
        header.PixelData = encapsulate([encode(np.ascontiguousarray(pixels))])
    header.update(tags)
    header.save_as(buffer := io.BytesIO(), enforce_file_format=True)
    return buffer.getvalue()


def item(**tags):
    (dataset := pydicom.Dataset()).update(tags)
    return [dataset]


def bare(content):
    """With no preamble and no meta information, in implicit VR."""
    header = pydicom.Dataset(pydicom.dcmread(io.BytesIO(content)))
    header.save_as(buffer := io.BytesIO(), implicit_vr=True, little_endian=True)
    return buffer.getvalue()


def with_chunk(png, name, body):
    return png[:33] + len(body).to_bytes(4) + name + body + zlib.crc32(name + body).to_bytes(4) + png[33:]


def lossless_jpeg(bits):
    space = {"colorspace": "RGB", "outcolorspace": "RGB"} if bits == 8 else {}
    return lambda pixels: imagecodecs.jpeg8_encode(pixels, lossless=True, bitspersample=bits, **space)


def turned(form):
    exif = Image.Exif()
    exif[274] = 6
    return (
        saved(np.rot90(COLOUR), form, exif=exif, quality=98)
        if form == "JPEG"
        else saved(np.rot90(COLOUR), form, exif=exif)
    )


FORMS = {
    "jpeg": (saved(COLOUR, "JPEG", quality=98), COLOUR),
    "large jpeg": (saved(COLOUR.repeat(4, 0).repeat(4, 1), "JPEG", quality=98), COLOUR),
    "tiff": (saved(COLOUR, "TIFF"), COLOUR),
    "alpha": (saved(np.dstack([COLOUR, np.full_like(GREY, 255)]), "PNG"), COLOUR),
    "wide": (saved(np.pad(COLOUR, [(0, 0), (50, 50), (0, 0)]), "PNG"), COLOUR),
    "rotated jpeg": (turned("JPEG"), COLOUR),
    "rotated tiff": (turned("TIFF"), COLOUR),
    "grey": (saved(GREY, "PNG"), GREY),
    "16-bit png": (saved(GREY.astype(np.uint16) * 257, "PNG"), GREY),
    "16-bit colour png": (imagecodecs.png_encode(COLOUR.astype(np.uint16) * 257), COLOUR),
    "16-bit planar tiff": (
        imagecodecs.tiff_encode(
            np.moveaxis(COLOUR.astype(np.uint16) * 257, 2, 0).copy(), photometric=2, planarconfig=2
        ),
        COLOUR,
    ),
    "16-bit rotated tiff": (saved(np.rot90(GREY).astype(np.uint16) * 257, "TIFF", tiffinfo={274: 6}), GREY),
    "12-bit tiff": (saved(GREY_12, "TIFF", tiffinfo={281: 4095}), GREY),
    "12 significant bits": (with_chunk(saved(GREY_12, "PNG"), b"sBIT", b"\x0c"), GREY),
    "12 significant bits, scaled": (with_chunk(saved(GREY_12 * 16, "PNG"), b"sBIT", b"\x0c"), GREY),
    "negative tiff": (imagecodecs.tiff_encode(255 - GREY, photometric=0), GREY),
    "negative 16-bit tiff": (imagecodecs.tiff_encode(65535 - GREY_12 * 16, photometric=0), GREY),
    "float tiff": (saved(GREY / np.float32(255), "TIFF"), GREY),
    "odd exif": (with_chunk(saved(COLOUR, "PNG"), b"eXIf", bytes(20)), COLOUR),
    "no preamble": (dicom(COLOUR, "RGB", 8)[132:], COLOUR),
    "no meta information": (bare(dicom(COLOUR, "RGB", 8)), COLOUR),
    "deflated": (dicom(COLOUR, "RGB", 8, uid.DeflatedExplicitVRLittleEndian), COLOUR),
    "jpeg-ls": (dicom(COLOUR, "RGB", 8, uid.JPEGLSLossless, imagecodecs.jpegls_encode), COLOUR),
    "lossless jpeg": (dicom(COLOUR, "RGB", 8, uid.JPEGLosslessSV1, lossless_jpeg(8)), COLOUR),
    "12-bit lossless jpeg": (dicom(GREY_12, "MONOCHROME2", 12, uid.JPEGLosslessSV1, lossless_jpeg(12)), GREY),
    "12-bit jpeg 2000": (dicom(COLOUR_12, "RGB", 12, uid.JPEG2000Lossless, imagecodecs.jpeg2k_encode), COLOUR),
    "window": (dicom(GREY_12 + 900, "MONOCHROME2", 16, WindowCenter=[2948, 9], WindowWidth=[4096, 9]), GREY),
    "rescale and window": (
        dicom(GREY_12, "MONOCHROME2", 16, RescaleSlope=-2, RescaleIntercept=95, WindowCenter=-4000, WindowWidth=8190),
        255 - GREY,
    ),
    "window of a frame": (
        dicom(
            *(GREY_12, "MONOCHROME2", 16),
            SharedFunctionalGroupsSequence=item(FrameVOILUTSequence=item(WindowCenter=2048, WindowWidth=4096)),
        ),
        GREY,
    ),
    "look-up table": (
        dicom(
            *(GREY_12, "MONOCHROME2", 16),
            VOILUTSequence=item(LUTDescriptor=[4096, 0, 8], LUTData=(np.arange(4096, dtype="<u2") // 16).tobytes()),
        ),
        GREY,
    ),
    "blank window": (dicom(GREY_12, "MONOCHROME2", 12, WindowCenter=None, WindowWidth=None), GREY),
    "signed": (dicom(GREY_12.astype(np.int16) - 2048, "MONOCHROME2", 12), GREY),
    "inverse shape": (dicom(255 - GREY, "MONOCHROME2", 8, PresentationLUTShape="INVERSE"), GREY),
    "inverse twice said": (dicom(255 - GREY, "MONOCHROME1", 8, PresentationLUTShape="INVERSE"), GREY),
    "dicom": (dicom(COLOUR, "RGB", 8), COLOUR),
    "inverted 12-bit dicom": (dicom(4095 - GREY.astype(np.uint16) * 16, "MONOCHROME1", 12), GREY),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_pixels(form):
    content, clean = FORMS[form]
    assert np.abs(decode(content, 224).astype(int) - np.atleast_3d(clean)).mean() < 2


UNTAGGED = {
    "png": (saved(GREY_12, "PNG"), GREY),
    "colour png": (imagecodecs.png_encode(COLOUR_12), COLOUR),
    "colour tiff": (imagecodecs.tiff_encode(COLOUR_12, photometric=2), COLOUR),
    "brightest value in a tag": (saved(GREY_12, "TIFF", tiffinfo={281: 3000}), GREY),
    "float": (saved(GREY_12.astype(np.float32), "TIFF"), GREY),
    "dicom": (dicom(GREY_12, "MONOCHROME2", 16), GREY),
}


@pytest.mark.parametrize("form", UNTAGGED)
def test_a_range_that_no_tag_gives_comes_from_the_mapping_and_is_not_guessed(form):
    content, clean = UNTAGGED[form]
    with pytest.raises(Ambiguous, match="range: "):
        decode(content, 224)
    assert np.array_equal(*np.broadcast_arrays(decode(content, 224, Pictures(range=(0, 4095))), np.atleast_3d(clean)))
    assert np.abs(255 - decode(content, 224, Pictures(range=(0, 4095), invert=True)) - np.atleast_3d(clean)).max() == 0
    with pytest.raises(Unusable, match="far beyond"):
        decode(content, 224, Pictures(range=(0, 255)))


@pytest.mark.parametrize("brightest", [1023, 1024, 65535])
def test_one_pixel_changes_no_other(brightest):
    pixels = np.full((224, 224), 800, np.uint16)
    pixels[0, 0] = brightest
    assert decode(saved(pixels, "PNG"), 224, Pictures(range=(0, 1023)))[100, 100, 0] == 199
    with pytest.raises(Ambiguous):
        decode(saved(pixels, "PNG"), 224)


EYES = Modalities.parse({"modalities": {"images": {"kind": "image"}}, "sample_key": "eye"}, "study")


def test_a_dicom_file_of_another_patient_eye_or_scan_is_not_used(tmp_path):
    files = {
        "": {"PatientID": "p1 ", "ImageLaterality": "R", "Modality": "OP"},
        " ": {"PatientID": "ANONYMOUS"},
        "another patient": {"PatientID": "P2"},
        "other eye": {"Laterality": "L"},
        "both eyes": {"ImageLaterality": "B"},
        "'OPT'": {"Modality": "OPT"},
        "'FA'": {"Modality": "OP", "ImageType": ["ORIGINAL", "PRIMARY", "", "FA"]},
    }
    for number, tags in enumerate(files.values()):
        (tmp_path / f"{number}.dcm").write_bytes(dicom(GREY, "MONOCHROME2", 8, **tags))
    (tmp_path / "images.csv").write_text("patient_id,eye,path\n" + "".join(f"P1,OD,{n}.dcm\n" for n in range(7)))
    problems = read_modality(EYES, "images", tmp_path, Mapping()).reader.problems()
    assert list(problems) == [2, 3, 4, 5, 6] and all(list(files)[row] in text for row, text in problems.items())

    pseudonyms = Mapping.parse({"pictures": {"patient_tag": None}, "codes": {"eye": {"OD": "1"}}}, "mapping")
    assert list(read_modality(EYES, "images", tmp_path, pseudonyms).reader.problems()) == [3, 4, 5, 6]
    (tmp_path / "images.csv").write_text("patient_id,path\nP1,0.dcm\n")  # it would serve both eyes
    assert "no column 'eye'" in read_modality(EYES, "images", tmp_path, Mapping()).reader.problems()[0]


def test_a_folder_from_a_pacs_needs_no_table(tmp_path):
    right = dicom(GREY, "MONOCHROME2", 8, PatientID="007", ImageLaterality="R", StudyDate="20200131")
    for path, content in {
        "A/1/IM0": right,
        "A/2/copy.dcm": right,
        "B/IM0": dicom(GREY, "MONOCHROME2", 8, PatientID="8", Laterality="L", AcquisitionDateTime="20210203101500"),
        "B/IM1": dicom(GREY, "MONOCHROME2", 8, PatientID="8"),
        "B/IM2": dicom(GREY, "MONOCHROME2", 8, ImageLaterality="L"),
        "viewer.exe": b"MZ",
    }.items():
        (file := tmp_path / "images" / path).parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(content)
    found = read_modality(EYES, "images", tmp_path, Mapping(codes={"eye": {"R": "OD", "L": "OS"}}))
    assert found.reader.keys.astype(str).to_numpy().tolist() == [["007", "OD", "2020-01-31"], ["8", "OS", "2021-02-03"]]
    findings = found.inspect()
    assert not findings.exclusions
    for note, reason in zip(findings.notes, ["a copy", "no eye", "no id", "not DICOM"], strict=True):
        assert reason in note

    (tmp_path / "images/A/1/IM0").write_bytes(dicom(GREY_12, "MONOCHROME2", 16, PatientID="1", Laterality="R"))
    with pytest.raises(FedwardError, match=r"range: .*IM0"):
        read_modality(EYES, "images", tmp_path, Mapping()).inspect()


@pytest.mark.parametrize("side", [9000, 14000])
def test_a_small_file_of_too_many_pixels_is_refused(side):
    Image.new("1", (side, side)).save(buffer := io.BytesIO(), "PNG")
    with pytest.raises(Unusable, match="megapixels"):
        decode(buffer.getvalue(), 224)


def test_a_picture_of_one_very_long_row_is_refused():
    Image.new("1", (70_000, 1)).save(buffer := io.BytesIO(), "PNG")
    with pytest.raises(Unusable, match="65,535 pixels a side"):
        decode(buffer.getvalue(), 224)


def test_dicom_that_could_unpack_without_bound_is_refused(monkeypatch):
    with pytest.raises(Unusable, match="megapixels"):
        decode(dicom(GREY, "MONOCHROME2", 8, Rows=60000, Columns=60000), 224)
    with pytest.raises(Unusable, match="damaged"):  # the frame is larger than the header says
        decode(dicom(GREY, "MONOCHROME2", 8, uid.JPEGLSLossless, imagecodecs.jpegls_encode, Rows=8), 224)
    monkeypatch.setattr(dicom_files, "MAX_INFLATED_BYTES", 1000)
    with pytest.raises(Unusable, match="unpacks"):
        decode(dicom(GREY, "MONOCHROME2", 8, pydicom.uid.DeflatedExplicitVRLittleEndian), 224)


def test_check_lists_each_unusable_photograph_and_follows_no_path_outside(tmp_path):
    good, folder = saved(COLOUR, "JPEG"), tmp_path / "site"
    (folder / "eyes").mkdir(parents=True)
    for path, content in {
        "../other.jpg": good,
        "eyes/A.JPG": good,
        "cut.jpg": good[:3000],
        "text.jpg": b"text",
    }.items():
        (folder / path).write_bytes(content)
    (folder / "black.png").write_bytes(saved(0 * COLOUR, "PNG"))
    (folder / "link.jpg").symlink_to(tmp_path / "other.jpg")
    (folder / "up").symlink_to(tmp_path)
    with (folder / "huge.tif").open("wb") as file:
        file.truncate(photographs.MAX_PHOTOGRAPH_BYTES + 1)
    outside = ["../other.jpg", "..\\other.jpg", str(tmp_path / "other.jpg"), "link.jpg", "up/other.jpg", "C:\\a.jpg"]
    expected = dict.fromkeys(outside, "outside the data folder") | {
        "cut.jpg": "damaged",
        "text.jpg": "damaged",
        "black.png": "blank",
        "huge.tif": "limit",
        "none.jpg": "does not exist",
        "eyes": "does not exist",
        "": "empty",
    }
    rows = [f"p{number},{path}" for number, path in enumerate(["eyes\\A.JPG", *expected])]
    (folder / "images.csv").write_text("\n".join(["patient_id,path", *rows]))
    notes = read_modality(load_study("glaucoma"), "images", folder, Mapping()).inspect().details
    for number, (note, reason) in enumerate(zip(notes, expected.values(), strict=True), start=1):
        assert f"row {number + 2}, patient p{number}:" in note and reason in note
