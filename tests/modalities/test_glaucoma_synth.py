import pandas as pd
import pytest
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import cross_val_score
from sklearn.naive_bayes import MultinomialNB

from fedward.diseases.glaucoma import synth


@pytest.fixture(scope="module")
def tables(tmp_path_factory):
    synth.write(folder := tmp_path_factory.mktemp("clinic"), patients=400, seed=0)
    return {path.stem: pd.read_csv(path, index_col="patient_id") for path in folder.glob("*.csv")}


def test_a_seed_fixes_every_byte(tmp_path):
    def contents(name, seed):
        synth.write(tmp_path / name, patients=5, seed=seed)
        return {path.name: path.read_bytes() for path in (tmp_path / name).rglob("*.*")}

    assert contents("a", 1) == contents("b", 1) != contents("c", 2)


def test_every_table_lacks_a_few_patients(tables):
    assert set(tables) == {"labels", "notes", "images", "signals"}
    assert all(360 < table.index.nunique() < 400 for table in tables.values())


def test_notes_and_signals_tell_something_and_never_all(tables):
    notes = tables["notes"].join(tables["labels"], how="inner")
    assert not notes["text"].str.contains("glaucoma|healthy|diagnos", case=False).any()
    counts = CountVectorizer(ngram_range=(1, 2)).fit_transform(notes["text"])
    assert 0.6 < cross_val_score(MultinomialNB(), counts, notes["label"], scoring="roc_auc").mean() < 0.95
    curves = tables["signals"].groupby("patient_id").mean().join(tables["labels"], how="inner")
    assert 0.6 < roc_auc_score(curves["label"], curves["iop"]) < 0.95
