"""Notes and photographs through the real pretrained backbones."""

import json
import runpy
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import timm
import torch
from PIL import Image
from safetensors.torch import save_file
from timm.models._hub import save_for_hf

from fedward.diseases.glaucoma import synth
from fedward.errors import FedwardError
from fedward.inputs.assets import fetch_assets
from fedward.inputs.embedded import Backbone, purge_cache
from fedward.inputs.kinds.image import enhance
from fedward.inputs.modalities import read_labels, read_modality
from fedward.study.load import load_study
from fedward.study.mapping import Mapping
from fedward.study.modalities import Modalities

corrupt = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks/corrupt.py"))["corrupt"]
STUDY = load_study(
    "glaucoma",
    ["modalities.notes.encoder=sentence", "modalities.notes.reference=null", "modalities.images.reference=null"],
)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    synth.write(path := tmp_path_factory.mktemp("data"), patients=24, seed=0)
    return path


@pytest.fixture(scope="module")
def assets(tmp_path_factory):
    fetch_assets(STUDY, path := tmp_path_factory.mktemp("assets"))
    return path


@pytest.fixture
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "user-cache"))


def features(name, folder, assets, cache=None, study=STUDY, rows=slice(None)):
    wanted = read_labels(study, folder, Mapping(), labelled=False).frame[rows]
    return read_modality(study, name, folder, Mapping()).samples(wanted, assets, cache)[0]


def study_of(**modalities):
    return Modalities.parse({"modalities": modalities}, "study")


def write_notes(folder, notes):
    pd.DataFrame(notes, columns=["patient_id", "text"]).to_csv(folder / "notes.csv", index=False)


@pytest.mark.parametrize("name", ["notes", "images"])
def test_a_samples_features_have_norm_one_and_ignore_the_rest_of_the_batch(name, folder, assets):
    together, alone = features(name, folder, assets), features(name, folder, assets, rows=slice(1))
    assert together.rows.shape[1:] == STUDY.modalities[name].shape()
    assert np.linalg.norm(together.rows, axis=1) == pytest.approx(1, abs=1e-5)
    assert alone.rows == pytest.approx(together.rows[:1], abs=1e-5)


@pytest.fixture(params=["this CPU", "AVX2"])
def _either_cpu(request, monkeypatch):
    """With AVX2 the backbone runs in float32, with Winograd's convolution. It has three cores here."""
    if request.param == "AVX2":
        monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "AVX2")
        monkeypatch.setenv("OMP_NUM_THREADS", "3")


@pytest.mark.usefixtures("_either_cpu")
def test_a_photographs_features_are_the_same_bits_whoever_else_is_at_the_site(folder, assets):
    together = features("images", folder, assets).rows
    for rows in (slice(1), slice(3, None)):
        assert np.array_equal(features("images", folder, assets, rows=rows).rows, together[rows])


def test_features_on_any_cpu_and_any_cores_are_float32s_within_rounding(folder, assets, tmp_path, monkeypatch):
    study, found = study_of(images={"kind": "image", "precision": "float32"}), []
    shutil.copytree(folder, folder := tmp_path / "data")
    (damaged := sorted(folder.glob("images/*.jpg"))[4]).write_bytes(b"not a picture")
    for capability, cores in [("DEFAULT", "1"), ("AVX2", "3")]:
        monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda own=capability: own)
        monkeypatch.setenv("OMP_NUM_THREADS", cores)
        found.append(features("images", folder, assets, study=study))
    assert found[0].keys.equals(found[1].keys) and damaged.stem not in set(found[0].keys["patient_id"])
    assert 0 < np.linalg.norm(found[0].rows - found[1].rows, axis=1).max() < 1e-5


@pytest.mark.parametrize(("precision", "tolerance"), [("float32", 0.005), ("bfloat16", 0.04)])
@pytest.mark.parametrize("transformer", [False, True])
def test_the_fast_image_path_agrees_with_timms_own_model(folder, tmp_path, transformer, precision, tolerance):
    """The tolerance is a distance between vectors of length 1. A kit's weights are in half precision."""
    spec, name, options = {"kind": "image", "precision": precision}, "resnet18.a1_in1k", {}
    if transformer:  # untrained, and made for another size of picture
        torch.manual_seed(0)
        save_for_hf(timm.create_model("vit_tiny_patch16_384"), tmp_path / "vit", safe_serialization=True)
        spec |= {"backbone": str(tmp_path / "vit"), "dimensions": 192}
        name, options = f"local-dir:{tmp_path / 'vit'}", {"img_size": 224}
    fetch_assets(study := study_of(images=spec), tmp_path)
    found = features("images", folder, tmp_path, study=study, rows=slice(3))
    files = [folder / f"images/{patient}.jpg" for patient in found.keys["patient_id"]]
    pictures = np.stack([enhance(np.array(Image.open(path)), 2.0) for path in files])
    model = timm.create_model(name, pretrained=True, num_classes=0, **options).eval().requires_grad_(False)
    pixels = (pictures / 255 - model.pretrained_cfg["mean"]) / model.pretrained_cfg["std"]
    expected = torch.nn.functional.normalize(model(torch.tensor(pixels, dtype=torch.float32).permute(0, 3, 1, 2)))
    assert np.linalg.norm(found.rows - expected.numpy(), axis=1).max() < tolerance


@pytest.mark.parametrize("name", ["notes", "images", "signals"])
def test_corruption_lowers_quality_of_the_chosen_patients_only(name, folder, assets, tmp_path):
    chosen = corrupt(STUDY, folder, name, tmp_path / "bad", share=0.5, seed=0)
    before, after = features(name, folder, assets), features(name, tmp_path / "bad", assets)
    hit = after.keys["patient_id"].isin(chosen).to_numpy()
    assert np.median(before.quality.min(axis=1)) > 0.85 and after.quality[hit].min(axis=1).max() < 0.5
    assert after.rows[~hit] == pytest.approx(before.rows[~before.keys["patient_id"].isin(chosen)], abs=1e-5)


def test_the_cache_follows_content_and_forgets_one_patient(tmp_path, assets, monkeypatch):
    cache, encoded, encode = tmp_path / "cache", [], Backbone.encode
    monkeypatch.setattr(Backbone, "encode", lambda self, run, notes: encoded.extend(notes) or encode(self, run, notes))
    write_notes(tmp_path, [("a", "Dry eyes."), ("b", "Floaters.")])
    assert np.array_equal(*(features("notes", tmp_path, assets, cache).rows for _ in range(2)))
    write_notes(tmp_path, [("a", "Dry eyes."), ("b", "Glare.")])
    features("notes", tmp_path, assets, cache)
    purge_cache(cache, "a")
    features("notes", tmp_path, assets, cache)
    assert encoded == ["Dry eyes.", "Floaters.", "Glare.", "Dry eyes."]


@pytest.mark.parametrize("spoil", [lambda _: b"", lambda kept: kept[:-4], lambda kept: bytes(len(kept))])
def test_a_cache_entry_that_a_crash_spoilt_is_computed_again(tmp_path, assets, spoil):
    write_notes(tmp_path, [("a", "Dry eyes.")])
    before = features("notes", tmp_path, assets, tmp_path / "cache").rows
    (entry,) = tmp_path.glob("cache/*/*")
    entry.write_bytes(spoil(kept := entry.read_bytes()))
    assert np.array_equal(features("notes", tmp_path, assets, tmp_path / "cache").rows, before)
    assert entry.read_bytes() == kept and entry.stat().st_mode & 0o077 == 0


def test_an_empty_note_is_missing_and_junk_barely_moves_a_good_one(tmp_path, assets):
    good = 'Café owner, says "my side vision is poor".\r\nHer mother had the same trouble and used drops for years.'
    write_notes(tmp_path, [("a", good), ("b", good), ("b", "xqzvk jjwpt"), ("c", " ... "), ("d", "x" * 100_001)])
    found = features("notes", tmp_path, assets)
    assert found.keys["patient_id"].tolist() == ["a", "b"] and found.rows[0] @ found.rows[1] > 0.999
    empty, long = read_modality(STUDY, "notes", tmp_path, Mapping()).inspect().notes
    assert "patient c: the note is empty" in empty and "limit" in long


def test_a_negation_counts_alike_before_and_after_and_a_relatives_diagnosis_is_not_the_patients(tmp_path):
    fetch_assets(study := study_of(notes={"kind": "text"}), assets := tmp_path / "assets")
    notes = ["glaucoma", "no glaucoma", "glaucoma ruled out", "Glaucoma: no", "mother has glaucoma"]
    write_notes(tmp_path, list(zip("abcde", notes, strict=True)))
    own, before, after, answered, relatives = features("notes", tmp_path, assets, study=study).rows
    assert own @ before < 0 and before == pytest.approx(after) and before == pytest.approx(answered)
    assert abs(own @ relatives) < 0.3


def test_own_word_vectors_weigh_rare_words_more_and_a_site_needs_no_source_file(tmp_path, own_cache):
    pytest.importorskip("gensim")
    words = ["eye 1 0 0", *(f"filler{rank} 0 0 1" for rank in range(500)), "Scotoma 0 1 0"]
    (source := tmp_path / "words.txt").write_text("\n".join([f"{len(words)} 3", *words]))
    spec = {"kind": "text", "encoder": "word_vectors", "vectors": str(source)}
    with pytest.raises(FedwardError, match="Set dimensions: 3"):
        fetch_assets(study_of(notes=spec), tmp_path / "assets")
    fetch_assets(study_of(notes=spec | {"dimensions": 3}), tmp_path / "assets")
    source.unlink()
    write_notes(tmp_path, [("a", "eye scotoma"), ("b", "no scotoma")])
    rows = features("notes", tmp_path, tmp_path / "assets", study=study_of(notes=spec | {"dimensions": 3})).rows
    assert rows[0, 1] > rows[0, 0] > 0 and rows[1].tolist() == [0, -1, 0]


def test_derived_word_vectors_put_related_words_close(tmp_path):
    study = study_of(notes={"kind": "text", "encoder": "word_vectors"})
    fetch_assets(study, tmp_path / "assets")
    write_notes(tmp_path, [("a", "physician"), ("b", "doctor"), ("c", "railway"), ("d", "the"), ("e", "眼圧 ok\u200b")])
    rows = features("notes", tmp_path, tmp_path / "assets", study=study).rows
    assert rows.shape == (5, 300) and np.isfinite(rows).all()
    assert rows[0] @ rows[1] > 0.5 > rows[0] @ rows[2]


def test_a_local_backbone_and_reference_centre_and_project_and_are_read_again_when_changed(folder, tmp_path, own_cache):
    (model := tmp_path / "model").mkdir()
    config = {"architecture": "test_resnet", "pretrained_cfg": {"mean": [0.5] * 3, "std": [0.5] * 3}}
    (model / "config.json").write_text(json.dumps(config))
    torch.manual_seed(0)
    network = timm.create_model("test_resnet")
    save_file(network.state_dict(), model / "model.safetensors")
    reference = shutil.copytree(folder / "images", tmp_path / "reference")
    spec = {"kind": "image", "backbone": str(model), "reference": str(reference), "components": 4, "whitening": 1}
    study = study_of(images=spec | {"dimensions": network.num_features})
    fetch_assets(study, tmp_path / "assets")
    rows = features("images", folder, tmp_path / "assets", study=study).rows
    assert rows.shape[1] == 4 and np.linalg.norm(rows.mean(axis=0)) < 0.3

    (model / "config.json").write_text(json.dumps(config | {"architecture": "local-dir:elsewhere"}))
    with pytest.raises(FedwardError, match="not a timm model"):
        fetch_assets(study, tmp_path / "assets")


@pytest.mark.parametrize(("reference", "message"), [("absent", "at least 20"), ("synthetic:gout", "no synthetic")])
def test_an_unusable_reference_is_refused(tmp_path, own_cache, reference, message):
    with pytest.raises(FedwardError, match=message):
        fetch_assets(study_of(notes={"kind": "text", "reference": reference}), tmp_path)


def test_missing_assets_are_named(folder, tmp_path):
    with pytest.raises(FedwardError, match=r"notes\.tokenizer\.json is missing"):
        features("notes", folder, tmp_path)
