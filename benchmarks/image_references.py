"""What a reference does to photographs: python benchmarks/image_references.py FOLDER...

Each folder has labels.csv and images.csv, with an `eye` column if a patient has two labels.
"""

import sys
import tempfile
from pathlib import Path

from fedward.data.assets import fetch_assets
from fedward.data.table import read_table
from fedward.data.vertical import read_labels, read_modality
from fedward.study.mapping import Mapping
from fedward.study.modalities import Modalities
from noisy_mean import auroc

SETTINGS = {
    "no reference": {},
    "synthetic centre": {"reference": "synthetic:glaucoma"},
    "32 whitened components": {"reference": "synthetic:glaucoma", "components": 32, "whitening": 0.5},
}


def main(folder: Path, scratch: Path) -> None:
    sample_key = "eye" if "eye" in read_table(folder / "labels.csv", Mapping(), optional=["eye"]) else None
    for name, settings in SETTINGS.items():
        study = Modalities.parse(
            {"modalities": {"images": {"kind": "image"} | settings}, "sample_key": sample_key}, name
        )
        fetch_assets(study, scratch / name)
        wanted = read_labels(study, folder, Mapping()).frame
        found, _ = read_modality(study, "images", folder, Mapping()).samples(wanted, scratch / name, scratch / "cache")
        print(f"{folder.name}, {len(found)} photographs, {name}: AUROC under noise {auroc(found):.3f}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        for argument in sys.argv[1:]:
            main(Path(argument), Path(temporary))
