"""A photograph's heat map, and the cache of its features."""

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image

from fedward.diseases.glaucoma.discs import draw_disc
from fedward.heat_maps import heat_maps
from fedward.inputs.assets import fetch_assets
from fedward.inputs.modalities import read_labels, read_modality
from fedward.prediction import read_inputs
from fedward.study.load import parse_study
from fedward.study.mapping import Mapping
from fedward.study.pictures import Pictures
from fedward.training.build import build
from fedward.training.trained import Model
from fedward_deploy import api

PLAIN = draw_disc(np.random.default_rng(0), 0.5, poor=False)
MARKED = PLAIN.copy()
MARKED[10:70, 150:210] = np.indices((60, 60)).sum(axis=0)[..., None] // 6 % 2 * 255  # stripes at the upper right


def trained(folder, kind):
    """A model whose weights point from the plain photograph to the marked one."""
    for name, pixels in {"plain": PLAIN, "marked": MARKED}.items():
        Image.fromarray(pixels).save(folder / f"{name}.png")
    rows = ["a,plain.png", "b,marked.png", "c,plain.png", "c,marked.png", "c,absent.png", "d,absent.png"]
    (folder / "images.csv").write_text("\n".join(["patient_id,path", *rows]))
    images = {"kind": "image", "precision": "float32", "clahe": 0, "size": 70}
    fields = {"name": "eyes", "kind": kind, "event_rate": 0.3, "modalities": {"images": images}}
    sites = {"sites": [{"holds": ["images"]}, {"holds": ["labels"]}]} if kind == "vertical" else {}
    fetch_assets(study := parse_study(fields | sites, "study"), folder / "assets")
    blocks = {name: build(study, name) for name in study.blocks()}
    plain, marked = features(study, folder, Mapping(), None)[:2]
    encoder = blocks["images"] if kind == "vertical" else blocks["predictor"].encoders[0]
    encoder.head.weight[0] = torch.tensor(marked - plain)
    return Model(study, blocks, 0.0, "run", {}, folder / "assets", {}, coarse_evidence=False)


def features(study, folder, mapping, cache):
    wanted = read_labels(study, folder, mapping, labelled=False).frame
    return read_modality(study, "images", folder, mapping).samples(wanted, folder / "assets", cache)[0].rows


def is_at_the_mark(cells):
    row, column = np.divide(np.unravel_index(cells.argmax(), cells.shape), cells.shape)
    return row < 0.35 and column > 0.55


@pytest.mark.parametrize("kind", ["vertical", "horizontal"])
def test_a_heat_map_points_at_what_moved_the_risk(tmp_path, kind, monkeypatch):
    model = trained(tmp_path, kind)
    monkeypatch.setattr("fedward.heat_maps.MAX_SAMPLES", 2)
    notes = api.predict(model, tmp_path, heat_maps=(out := tmp_path / "maps")).notes
    index = pd.read_csv(out / "index.csv")
    assert index["patient_id"].tolist() == ["b", "c", "c"] and "Only the 2 highest" in notes[-1]
    red, _, blue = np.array(Image.open(out / index["heat_map"][0]), int)[:448, 448:].transpose(2, 0, 1)
    assert is_at_the_mark(red - blue)

    (tmp_path / "images.csv").write_text("patient_id,path\nb,marked.png")
    model.last.scaled(-1)
    (found,) = heat_maps(model, read_inputs(model, tmp_path, Mapping(), labelled=False), tmp_path, Mapping())
    assert is_at_the_mark(-found.cells) and found.cells.min() == pytest.approx(-index["highest"][0], abs=1e-5)


def test_cached_features_do_not_outlive_a_change_in_how_pictures_are_read(tmp_path):
    study, cache = trained(tmp_path, "horizontal").study, tmp_path / "cache"
    negatives = Mapping(pictures=Pictures(invert=True))
    before, after = (features(study, tmp_path, mapping, cache) for mapping in (Mapping(), negatives))
    assert np.array_equal(after, features(study, tmp_path, negatives, None)) and not np.allclose(before, after)
