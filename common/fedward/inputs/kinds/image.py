"""Photographs: CLAHE, the pooled output of a pretrained network, and quality from focus and exposure."""

import io
import json
import shutil
from pathlib import Path
from typing import TYPE_CHECKING, Literal

import numpy as np
from pydantic import Field

from fedward.errors import FedwardError
from fedward.files import link_or_copy
from fedward.inputs.backbones import CONFIG, WEIGHTS, fetch, load_weights, save_weights
from fedward.inputs.embedded import Backbone, EmbeddedModality, EmbeddedReader, Encode
from fedward.inputs.photographs import decode, decoding, is_dicom, locate, read_photograph
from fedward.inputs.reader import Unusable
from fedward.study.pictures import Pictures

if TYPE_CHECKING:
    import pandas as pd
    import torch

# A photograph is recognised by its end, since its header may hold the patient's id.
_TAIL_BYTES = 2**16
# Sample keys that name an eye, by DICOM's code for it.
_EYES = {"R": {"r", "od", "re", "right", "righteye"}, "L": {"l", "os", "le", "left", "lefteye"}}
_SIDE_KEYS = {"eye", "side", "laterality"}


class ImageModality(EmbeddedModality):
    kind: Literal["image"] = "image"
    backbone: str = "timm/resnet18.a1_in1k"
    dimensions: int = Field(512, ge=1, le=4096)
    size: int = Field(224, ge=32, le=1024)
    # CLAHE's contrast limit. 0 switches it off.
    clahe: float = Field(2.0, ge=0, le=40)
    # The backbone's arithmetic. A CPU with no bfloat16 instructions uses float32 either way.
    precision: Literal["bfloat16", "float32"] = "bfloat16"
    # The kinds of DICOM file that are read, as Modality codes, or None for any. These are photographs and "other".
    scans: tuple[str, ...] | None = ("OP", "XC", "ES", "GM", "SM", "DMS", "SC", "OT")

    def columns(self) -> list[str]:
        return ["path"]


class ImageBackbone(Backbone[ImageModality]):
    batch = 8
    suffixes = (".jpg", ".jpeg", ".png", ".tif", ".tiff", ".dcm")
    libraries = ("pillow", "pydicom", "imagecodecs")

    def __init__(self, name: str, spec: ImageModality, assets: Path, pictures: Pictures | None = None) -> None:
        super().__init__(name, spec, assets)
        self.pictures = pictures or Pictures()

    def fingerprint(self) -> bytes:
        return super().fingerprint() + self.pictures.model_dump_json().encode()

    def files(self) -> tuple[str, ...]:
        return CONFIG, WEIGHTS

    def fetch(self) -> None:
        shutil.copyfile(fetch(self.spec.backbone, CONFIG), self.path(CONFIG))
        save_weights(self._model(fetch(self.spec.backbone, WEIGHTS)), self.path(WEIGHTS))

    def prepare(self, content: bytes) -> np.ndarray:
        return decode(content, self.spec.size, self.pictures)

    def blank(self) -> np.ndarray:
        return np.zeros((self.spec.size, self.spec.size, 3), np.uint8)

    def _network(self) -> "tuple[torch.nn.Module, torch.Tensor, torch.Tensor]":
        """The frozen model, and the mean and spread of the pixels that it was trained on."""
        import torch
        from timm.models.vision_transformer import VisionTransformer

        model, side = self._model(self.path(WEIGHTS)), self.spec.size
        if isinstance(model, VisionTransformer):  # its position embeddings are for one size
            model.set_input_size(img_size=(side, side))
        trained_on = json.loads(self.path(CONFIG).read_bytes())["pretrained_cfg"]
        # One value for each byte of a row of pixels, which is much faster to apply than one for each colour.
        mean, spread = (255 * torch.tensor(trained_on[key]).repeat(side, 1) for key in ("mean", "std"))
        return model, mean, spread

    def load(self) -> Encode:
        import cv2  # noqa: F401  (two threads cannot import it at once)
        import torch
        from torch.fx.experimental.optimization import fuse

        from fedward.inputs.winograd import use_winograd
        from fedward.training.device import backbone_device

        (model, mean, spread), side, device = self._network(), self.spec.size, backbone_device()
        if any(isinstance(layer, torch.nn.BatchNorm2d) for layer in model.modules()):
            model = fuse(model, inplace=True)
        quick = has_bfloat16() if device == "cpu" else torch.cuda.get_device_capability(device)[0] >= 8
        dtype = torch.bfloat16 if self.spec.precision == "bfloat16" and quick else torch.float32
        model = model.to(device, dtype).to(memory_format=torch.channels_last)
        if device == "cpu" and torch.backends.cpu.get_cpu_capability() == "AVX2":
            use_winograd(model.requires_grad_(False))

        def encode(pictures: list[np.ndarray]) -> np.ndarray:
            # Rounding depends on the batch's shape. With one shape, a picture's vector depends on that picture alone.
            pixels = np.zeros((self.batch, side, side, 3), np.float32)
            for at, picture in enumerate(pictures):
                pixels[at] = enhance(picture, self.spec.clahe)
            with torch.inference_mode():
                scaled = torch.from_numpy(pixels).sub_(mean).div_(spread).to(device, dtype)
                vectors = model(scaled.permute(0, 3, 1, 2))[: len(pictures)]
            return np.hstack([vectors.float().cpu().numpy(), [quality(picture) for picture in pictures]])

        return encode

    def _model(self, weights: Path) -> "torch.nn.Module":
        import timm

        architecture = json.loads(self.path(CONFIG).read_bytes()).get("architecture")
        # timm would fetch a name such as hf-hub:x, so only the names that it has built in are passed to it.
        if architecture not in timm.list_models():
            raise FedwardError(f"modalities.{self.name}: the backbone '{self.spec.backbone}' is not a timm model.")
        model = timm.create_model(architecture, pretrained=False, num_classes=0)
        load_weights(model, weights)
        return model


class ImageReader(EmbeddedReader):
    backbone = ImageBackbone
    slow_to_check = True

    def parse(self) -> None:
        self.paths: list[str] = self.table.text("path").tolist()

    def file(self, row: int) -> Path:
        return locate(self.folder, self.paths[row])

    def content(self, row: int) -> bytes:
        content = read_photograph(self.file(row))
        if is_dicom(content):
            with decoding():
                self._check_tags(row, content)
        return content

    def _check_tags(self, row: int, content: bytes) -> None:
        """A file that says nothing of its patient, eye or kind is taken at the table's word."""
        from fedward.inputs import dicom

        header = dicom.read(io.BytesIO(content), with_pixels=False)
        named = [id_.casefold() for id_ in dicom.patient_ids(header, self.pictures)]
        if named and self.keys["patient_id"].iat[row].casefold() not in named:
            raise Unusable(
                "the DICOM file names another patient. If the table's ids are pseudonyms, set "
                "`pictures: {patient_tag: null}` in the mapping"
            )
        if (scan := dicom.scan(header)) and self.spec.scans is not None and scan not in self.spec.scans:
            raise Unusable(f"the DICOM file is a scan of kind {scan[:16]!r}, which is not among the study's `scans`")
        side, key = dicom.side(header), self.keys["sample"].iat[row]
        if side and not key and str(self.sample_key).lower() in _SIDE_KEYS and side != "B":
            raise Unusable(f"the DICOM file is of one side, and the table has no column '{self.sample_key}'")
        written = self.table.frame[self.sample_key].iat[row] if key else ""  # before the mapping's codes
        if side and (wanted := _eye(key) or _eye(written)) and wanted != side:
            raise Unusable("the DICOM file is of both eyes" if side == "B" else "the DICOM file is of the other eye")

    @property
    def pictures(self) -> Pictures:
        return self.table.mapping.pictures

    def with_assets(self, assets: Path) -> ImageBackbone:
        return ImageBackbone(self.name, self.spec, assets, self.pictures)

    def explain(self, row: int, reason: str) -> str:
        return f"{reason} ({self.paths[row]!r})"

    def excerpt(self, row: int) -> bytes:
        try:
            with self.file(row).open("rb") as file:
                file.seek(max(file.seek(0, 2) - _TAIL_BYTES, 0))
                return file.read()
        except (Unusable, OSError):
            return b""

    def shard(self, rows: np.ndarray, folder: Path) -> "pd.DataFrame":
        return super().shard(rows, folder).assign(path=[self._copy(row, folder) for row in rows])

    def _copy(self, row: int, folder: Path) -> str:
        """Link or copy a row's photograph into `folder`, and return the path to write."""
        try:
            source = self.file(row)
        except Unusable:
            return self.paths[row]
        written = Path(f"{self.name}.files", source.relative_to(self.folder.resolve()))
        link_or_copy(source, folder / written)
        return written.as_posix()


SETTINGS, READER = ImageModality, ImageReader


def _eye(key: str) -> str:
    letters = "".join(filter(str.isalnum, key.lower()))
    return next((side for side, keys in _EYES.items() if letters in keys), "")


def has_bfloat16() -> bool:
    """Whether the CPU has the instructions. Emulated, bfloat16 is slower than float32."""
    import torch

    wide = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"
    return wide and torch.cpu._is_avx512_bf16_supported()


def enhance(picture: np.ndarray, limit: float) -> np.ndarray:
    """CLAHE on lightness alone, which leaves colours as they are."""
    import cv2

    if not limit:
        return picture
    lab = cv2.cvtColor(picture, cv2.COLOR_RGB2LAB)
    lab[..., 0] = cv2.createCLAHE(limit, (8, 8)).apply(lab[..., 0])
    return cv2.cvtColor(lab, cv2.COLOR_LAB2RGB)


def quality(picture: np.ndarray) -> tuple[float, float]:
    """Focus and exposure, judged in the middle of the picture: its corners may be a camera's black mask."""
    import cv2

    picture = cv2.resize(picture, (224, 224), interpolation=cv2.INTER_AREA)
    middle = np.s_[40:-40, 40:-40]
    grey = cv2.cvtColor(picture, cv2.COLOR_RGB2GRAY).astype(np.float32)
    scales = [grey[middle], *(cv2.GaussianBlur(grey, (0, 0), sigma)[middle] for sigma in (1, 2, 6))]
    # Ratios of contrast between scales do not depend on brightness. Blur removes detail; noise adds only grain.
    grain, detail, shapes = np.diff(scales, axis=0).std(axis=(1, 2)) + 1e-3
    focus = np.interp(detail / shapes, (0.14, 0.26), (0, 1)) * np.interp(grain / detail, (1.8, 3.5), (1, 0))
    light = np.max(cv2.split(picture[middle]), axis=0)  # far faster than a maximum along the colours
    exposure = np.interp(light.mean(), (25, 75), (0, 1)) * np.interp((light > 250).mean(), (0.35, 0.95), (1, 0))
    return float(focus), float(exposure)
