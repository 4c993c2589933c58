"""From photograph files to features, beside a plain timm loop with OpenCV.

Both load the default backbone from the disk, and read the same JPEG files on the same threads. The peer is imread,
resize, CLAHE and batches of 8 (faster than 1 or 32) in float32 under `inference_mode`. Ours is what a site runs, with
an empty cache, so it also reads the table, judges quality and writes the cache. Its lead comes from bfloat16 on a
CPU that has the instructions, and from Winograd's convolution on one with AVX2 alone. With ATEN_CPU_CAPABILITY=avx2 and
ONEDNN_MAX_CPU_ISA=AVX2, a wider CPU runs both sides as that one would.
"""

import tempfile
from contextlib import contextmanager
from pathlib import Path

import cv2
import numpy as np
import pandas as pd
import timm
import torch

from fedward.diseases.glaucoma.discs import draw_disc
from fedward.inputs.assets import fetch_assets
from fedward.inputs.backbones import WEIGHTS, fetch
from fedward.inputs.kinds.image import enhance
from fedward.inputs.modalities import read_labels, read_modality
from fedward.study.mapping import Mapping
from fedward.study.modalities import Modalities

STUDY = Modalities.parse({"modalities": {"images": {"kind": "image"}}}, "image_features")
PHOTOGRAPHS = 128
# A side in pixels: a crop of the optic disc, and a fundus camera's 4 megapixels.
SIDES = {"small": 224, "large": 2048}
BATCH = 8


def write_photographs(folder, side, count):
    rng, files = np.random.default_rng(0), [folder / f"{number}.jpg" for number in range(count)]
    for path in files:
        picture = cv2.resize(draw_disc(rng, rng.random(), poor=False), (side, side), interpolation=cv2.INTER_CUBIC)
        cv2.imwrite(str(path), picture[..., ::-1], [cv2.IMWRITE_JPEG_QUALITY, 90])
    rows = {"patient_id": [f"P{path.stem:0>4}" for path in files], "path": [path.name for path in files]}
    pd.DataFrame(rows).to_csv(folder / "images.csv", index=False)
    return files


def plain_features(files, spec, weights):
    name = spec.backbone.removeprefix("timm/")
    model = timm.create_model(name, pretrained=True, pretrained_cfg_overlay={"file": weights}, num_classes=0).eval()
    mean, spread = (torch.tensor(model.pretrained_cfg[key])[:, None, None] for key in ("mean", "std"))
    found = []
    for start in range(0, len(files), BATCH):
        pictures = [cv2.imread(str(path), cv2.IMREAD_COLOR_RGB) for path in files[start : start + BATCH]]
        pictures = [enhance(cv2.resize(picture, (spec.size, spec.size)), spec.clahe) for picture in pictures]
        pixels = torch.from_numpy(np.stack(pictures)).permute(0, 3, 1, 2).contiguous()
        with torch.inference_mode():
            found.append(model((pixels / 255 - mean) / spread))
    return torch.cat(found).numpy()


def our_features(folder, side, count):
    """Our action on new photographs, and their files."""
    files = write_photographs(folder, side, count)
    fetch_assets(STUDY, folder / "assets")
    wanted = read_labels(STUDY, folder, Mapping(), labelled=False).frame

    def ours():
        cache = Path(tempfile.mkdtemp(dir=folder))
        return read_modality(STUDY, "images", folder, Mapping()).samples(wanted, folder / "assets", cache)[0].rows

    return ours, files


@contextmanager
def image_features(size):
    cv2.setNumThreads(torch.get_num_threads())
    spec = STUDY.modalities["images"]
    with tempfile.TemporaryDirectory() as scratch:
        ours, files = our_features(Path(scratch), SIDES[size], PHOTOGRAPHS)
        weights = str(fetch(spec.backbone, WEIGHTS))
        yield ours, lambda: plain_features(files, spec, weights)


ROWS = {"image_features": image_features}
