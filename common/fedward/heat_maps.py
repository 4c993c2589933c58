"""Where in a photograph a risk comes from: occlusion sensitivity (Zeiler and Fergus, 2014), with a blur.

Gradient methods are quicker, but they need not show what the model does when a region is taken away.
A map describes the model, not the disease: a red region is no evidence of a lesion.
"""

import io
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from fedward.data.table import write_csv
from fedward.files import write_atomic
from fedward.inputs import linkage
from fedward.inputs.embedded import Encode, pooled
from fedward.inputs.joined import Inputs
from fedward.inputs.kinds.image import ImageBackbone, ImageReader
from fedward.inputs.modalities import KEYS, read_labels, read_modality
from fedward.inputs.reader import Unusable
from fedward.location import Data
from fedward.prediction import as_written
from fedward.progress import track
from fedward.samples import Samples
from fedward.study.mapping import Mapping
from fedward.study.modalities import QUALITY_INDICATORS
from fedward.study.schema import VerticalStudy
from fedward.training.fusion import evidence
from fedward.training.trained import Model

INDEX = "index.csv"
# A photograph takes as long as scoring fifty.
MAX_SAMPLES = 50
_GRID = 7
_SIDE = 448
_CAUTION = "This shows what the model responds to. It is coarse, and no evidence of a lesion."


class HeatMap(NamedTuple):
    """`sample` is a row of the inputs. `cells` has how far its logit falls as each part of `picture` is blurred."""

    sample: int
    modality: str
    path: str
    picture: np.ndarray
    cells: np.ndarray


def write_heat_maps(model: Model, inputs: Inputs, data: Data, mapping: Mapping, folder: Path) -> list[str]:
    """A PNG for each photograph of the highest risks, and an index of them. Returns what to tell the user."""
    if not (names := [name for name, spec in model.study.modalities.items() if spec.kind == "image"]):
        return []
    for earlier in folder.glob("heat-map-*.png"):
        earlier.unlink()
    rows = []
    for number, found in enumerate(heat_maps(model, inputs, data, mapping), 1):
        write_atomic(file := folder / f"heat-map-{number:04}.png", _drawn(found), secret=True)
        rows.append((found.sample, found.modality, found.path, file.name, found.cells.min(), found.cells.max()))
    table = pd.DataFrame(rows, columns=["row", "modality", "path", "heat_map", "lowest", "highest"])
    keys = inputs.samples.keys.iloc[table.pop("row")].reset_index(drop=True)
    write_csv(as_written(model, keys.join(table)).round(6), folder / INDEX)
    notes = [f"Wrote {len(rows)} heat map(s) to {folder}, and listed them in its {INDEX}. {_CAUTION}"]
    if any(int(inputs.findings[name].counts.get("samples with input", 0)) > MAX_SAMPLES for name in names):
        notes.append(f"Only the {MAX_SAMPLES} highest risks have heat maps. For others, predict for them alone.")
    return notes


def heat_maps(model: Model, inputs: Inputs, data: Data, mapping: Mapping) -> Iterator[HeatMap]:
    """The highest risk first."""
    study, samples = model.study, inputs.samples
    wanted = samples.keys[KEYS].merge(read_labels(study, data, mapping, labelled=False).frame, how="left", on=KEYS)
    by_risk = np.argsort(-model.last.logits(samples), kind="stable")
    for index, (name, spec) in enumerate(study.modalities.items()):
        if spec.kind != "image" or not inputs.findings[name].counts.get("samples with input"):
            continue
        modality = read_modality(study, name, data, mapping)
        pairs, _ = modality.pairs(linkage.translated(wanted, linkage.ids_in(study, name, data, mapping)))
        reader = modality.reader
        assert isinstance(reader, ImageReader)
        # The rounding of bfloat16 would hide what one region does.
        backbone = ImageBackbone(
            name, reader.spec.model_copy(update={"precision": "float32"}), model.assets, reader.pictures
        )
        encode, reference = backbone.load(), backbone.reference()
        present = (
            samples.rows[:, index, 0] if study.kind == "vertical" else samples.rows[:, index - len(study.modalities)]
        )
        for sample in track(by_risk[present[by_risk] > 0][:MAX_SAMPLES].tolist(), f"Heat maps of {name}"):
            pictures = dict(_pictures(reader, backbone, pairs.loc[pairs["position"] == sample, "row"].tolist()))
            outputs = [_outputs(backbone, encode, [picture, *_blurred(picture)]) for picture in pictures.values()]
            whole = np.array([each[0] for each in outputs])
            for place, (row, picture) in enumerate(pictures.items()):
                variants = np.repeat(whole[None], len(outputs[place]), axis=0)
                variants[:, place, :-QUALITY_INDICATORS] = outputs[place][:, :-QUALITY_INDICATORS]
                logits = _logits(
                    model, name, samples.take(np.array([sample])), [pooled(v, reference) for v in variants]
                )
                yield HeatMap(sample, name, reader.paths[row], picture, (logits[0] - logits[1:]).reshape(_GRID, _GRID))


def _pictures(reader: ImageReader, backbone: ImageBackbone, rows: list[int]) -> Iterator[tuple[int, np.ndarray]]:
    for row in rows:
        try:
            yield row, backbone.prepare(reader.content(row))
        except Unusable:  # the prediction's notes list it
            continue


def _blurred(picture: np.ndarray) -> Iterator[np.ndarray]:
    """The picture with each cell blurred in turn. The blur fades out, since a network would respond to an edge."""
    import cv2

    width = len(picture) / _GRID
    cell, blur = (np.arange(len(picture)) // width).astype(int), cv2.GaussianBlur(picture, (0, 0), 0.6 * width)
    for row, column in np.ndindex(_GRID, _GRID):
        inside = np.outer(cell == row, cell == column).astype(np.float32)
        cover = np.minimum(1.6 * cv2.GaussianBlur(inside, (0, 0), 0.2 * width), 1)[..., None]
        yield np.rint(picture * (1 - cover) + blur * cover).astype(np.uint8)


def _outputs(backbone: ImageBackbone, encode: Encode, pictures: list[np.ndarray]) -> np.ndarray:
    starts = range(0, len(pictures), backbone.batch)
    return np.concatenate([backbone.encode(encode, pictures[at : at + backbone.batch]) for at in starts])


def _logits(model: Model, name: str, sample: Samples, variants: list[tuple[np.ndarray, np.ndarray]]) -> np.ndarray:
    """Of the one `sample`, with each of these features and qualities for a modality. Evidence is not rounded."""
    features, quality = (np.array(part, np.float32) for part in zip(*variants, strict=True))
    copies = sample.take(np.zeros(len(variants), int))
    rows = copies.rows.copy()
    if isinstance(model.study, VerticalStudy):
        own = replace(copies, rows=features, quality=quality)
        rows[:, list(model.study.modalities).index(name)] = evidence(model.blocks[name], own)
    else:
        rows[:, model.study.spans()[name]] = features
    return model.last.logits(replace(copies, rows=rows))


def _drawn(found: HeatMap) -> bytes:
    """The photograph as the model was given it, and beside it the map over the same in grey."""
    from PIL import Image, ImageDraw

    size, strongest = (_SIDE, _SIDE), max(float(np.abs(found.cells).max()), 1e-12)
    picture = Image.fromarray(found.picture).resize(size, Image.Resampling.BICUBIC)
    heat = np.asarray(Image.fromarray(np.float32(found.cells / strongest)).resize(size, Image.Resampling.BILINEAR))
    colour, cover = np.where(heat[..., None] > 0, (230, 40, 20), (20, 90, 230)), 0.7 * np.abs(heat)[..., None]
    overlay = (1 - cover) * np.asarray(picture.convert("L"))[..., None] + cover * colour
    sheet = Image.new("RGB", (2 * _SIDE, _SIDE + 50), "white")
    sheet.paste(picture, (0, 0))
    sheet.paste(Image.fromarray(overlay.astype(np.uint8)), (_SIDE, 0))
    legend = f"Red raises the risk; blue lowers it. Blurring the strongest part moves the log odds by {strongest:.2g}."
    ImageDraw.Draw(sheet).multiline_text((8, _SIDE + 6), f"{legend}\n{_CAUTION}", "black", font_size=14)
    sheet.save(content := io.BytesIO(), "PNG", compress_level=3)
    return content.getvalue()
