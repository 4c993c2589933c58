"""Each kind of source gives what the same table gives as a CSV file."""

import datetime
import decimal
import gzip
import sqlite3
import tempfile
from contextlib import closing
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyreadstat
import pytest

from fedward.data import cells
from fedward.data.source import digests
from fedward.data.table import read_table
from fedward.data.typed import Frame
from fedward.diseases.ms import synth
from fedward.errors import FedwardError
from fedward.inputs.visits.windows import read_windows, write_shards
from fedward.location import Frames, locate
from fedward.study.load import load_study
from fedward.study.mapping import Mapping

MS = load_study("ms")
COHORT = synth.cohort(12, 0)


def to_zstd(table, path):
    with pa.output_stream(path, compression="zstd") as file:
        file.write(table.to_csv(index=False).encode())


def to_sqlite(table, path):
    with closing(sqlite3.connect(path)) as database:
        table.to_sql("seen", database, index=False)


WRITERS = {
    **dict.fromkeys(["csv.gz", "csv.bz2", "csv.xz", "csv.zip"], lambda table, path: table.to_csv(path, index=False)),
    "csv.zst": to_zstd,
    "parquet": lambda table, path: table.astype({"t2_lesion_volume": "float32", "dmt": "category"}).to_parquet(path),
    "dta": lambda table, path: table.to_stata(path, write_index=False, convert_dates={"visit_date": "td"}, version=118),
    "sav": lambda table, path: pyreadstat.write_sav(table.assign(visit_date=table["visit_date"].dt.date), path),
    "xpt": lambda table, path: pyreadstat.write_xport(table.assign(visit_date=table["visit_date"].dt.date), path),
}


def meaning(data, mapping=None):
    samples = read_windows(MS, data, mapping or Mapping()).samples
    return samples.keys.to_numpy().tolist(), samples.rows.tolist(), samples.label.tolist()


@pytest.fixture(scope="module")
def expected(tmp_path_factory):
    COHORT.to_csv(path := tmp_path_factory.mktemp("csv") / "visits.csv", index=False)
    return meaning(path)


@pytest.mark.parametrize("suffix", WRITERS)
def test_a_file_is_found_in_a_folder_and_read_and_a_damaged_one_is_named(tmp_path, expected, suffix):
    WRITERS[suffix](COHORT, path := tmp_path / f"visits.{suffix}")
    assert meaning(tmp_path) == expected
    path.write_bytes(path.read_bytes()[:300])
    with pytest.raises(FedwardError, match=f"visits.{suffix}"):
        meaning(tmp_path)


@pytest.mark.parametrize("suffix", ["csv.gz", "parquet", "dta"])
def test_a_file_past_a_limit_is_refused(tmp_path, monkeypatch, suffix):
    WRITERS[suffix](COHORT, path := tmp_path / f"visits.{suffix}")
    monkeypatch.setattr(cells, "MAX_ROWS", 10)
    with pytest.raises(FedwardError, match="limit"):
        meaning(path)


def test_a_small_file_that_unpacks_past_the_limit_is_refused(tmp_path, monkeypatch):
    (tmp_path / "a.csv.gz").write_bytes(gzip.compress(b"x\n" + b"y" * 200_000))
    pd.DataFrame({"x": ["y" * 1000] * 200}).to_parquet(tmp_path / "a.parquet")
    monkeypatch.setattr(cells, "MAX_BYTES", 100_000)
    for path in tmp_path.iterdir():
        with pytest.raises(FedwardError, match="limit"):
            read_table(path, Mapping())


def test_a_sqlite_file_is_read_by_a_query_and_never_written(tmp_path, expected):
    to_sqlite(COHORT, path := tmp_path / "my registry?.sqlite")
    before = path.read_bytes()
    assert meaning(path, Mapping(query="SELECT * FROM seen WHERE patient_id LIKE '%' -- all")) == expected
    for query, message in [
        (None, "tables.visits.query"),
        ("DELETE FROM seen", "syntax"),
        ("SELECT * FROM x", "no such"),
    ]:
        with pytest.raises(FedwardError, match=message):
            meaning(path, Mapping(query=query))
    assert path.read_bytes() == before


def test_a_dataframe_is_read_with_no_file(expected, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", "/nowhere")
    assert meaning(Frames({"visits": COHORT})) == meaning(Frames({"visits": COHORT.convert_dtypes()})) == expected
    assert meaning(Frames({"visits": COHORT.astype(object)}), Mapping(thousands=".")) == expected
    same, other = (digests(Frames({"visits": table}), Mapping()) for table in (COHORT[::-1], COHORT[1:]))
    assert digests(Frames({"visits": COHORT}), Mapping()) == same != other


def test_a_typed_cell_is_read_by_itself_whatever_the_others_hold():
    late = datetime.datetime(2020, 1, 15, 23, 30, tzinfo=datetime.timezone(datetime.timedelta(hours=-5)))
    columns = {
        "patient_id": [123456789012.0, 7, 0.5],
        "mixed": [2**60 + 1, decimal.Decimal("1E+2"), 2.5],
        "zoned": pd.Series([late] * 3),
        "objects": pd.Series([late.replace(tzinfo=datetime.UTC), late, late.date()], dtype=object),
    }
    table = read_table(Frame("t", pd.DataFrame(columns).astype({"mixed": object})), Mapping())
    assert table.ids("patient_id").tolist() == ["123456789012", "7", "0.5"]
    assert table.text("mixed").tolist() == [str(2**60 + 1), "100", "2.5"]
    assert {*table.dates("zoned"), *table.dates("objects")} == {np.datetime64("2020-01-15")}
    rounded = read_table(Frame("t", pd.DataFrame({"patient_id": np.float32([123456789])})), Mapping())
    rounded.ids("patient_id")
    assert "rounded" in rounded.problems.lines[0]


@pytest.mark.parametrize("write", [pyreadstat.write_sav, pyreadstat.write_dta])
def test_value_labels_say_what_codes_mean(tmp_path, write):
    codes = {"patient_id": 1, "edss": [0, 2, 2], "relapse": [1, 2, 1], "sex": 1, "dmt": [1, 2, 7]}
    codes |= {"t2_lesion_count": [4, 99, 5], "t2_lesion_volume": [1, 2, 2]}
    labels = {
        "patient_id": {1: "P-007"},
        "edss": {0: "normal"},
        "relapse": {1: "No", 2: "Yes"},
        "sex": {1: "männlich"},
        "dmt": {1: "Rebif", 2: "Tysabri", 7: "study drug"},
        "t2_lesion_count": {99: "Not done"},
        "t2_lesion_volume": {1: "10.5", 2: "3"},
    }
    path = tmp_path / f"visits.{write.__name__[-3:]}"
    days = [datetime.date(2020, month, 1) for month in (1, 2, 3)]
    write(pd.DataFrame(codes).assign(visit_date=days), path, variable_value_labels=labels)
    mapping = Mapping(codes={"sex": {"männlich": "M"}, "dmt": {7: "other"}})
    shard = write_shards(MS, path, mapping, {"P-007": "a"}, {"a": tmp_path / "a"})["a"]
    for source in ((path, mapping), shard):
        found = read_windows(MS, *source, labelled=False)
        assert found.visits.ids.tolist() == ["P-007"]
        assert {name: np.nan_to_num(found.observed[name], nan=-1).tolist() for name in list(codes)[1:]} == {
            "edss": [0, 2, 2],
            "relapse": [0, 1, 0],
            "sex": [1, 1, 1],
            "dmt": [1, 5, 7],
            "t2_lesion_count": [4, -1, 5],
            "t2_lesion_volume": [10.5, 3, 3],
        }


def test_a_sas_data_set_gives_its_text_dates_and_numbers(tmp_path):
    """ReadStat's C library wrote the file: Python has no writer."""
    packed = Path(__file__).with_name("made-up.sas7bdat.gz")
    (path := tmp_path / packed.stem).write_bytes(gzip.decompress(packed.read_bytes()))
    table = read_table(path, Mapping(), required=["patient_id", "day", "moment", "edss"])
    assert table.ids("patient_id").tolist() == ["007", "Ä2"] and table.text("edss").tolist() == ["2.5", ""]
    assert table.dates("day").tolist() == table.dates("moment").tolist() == [datetime.date(2020, 1, 15), None]
    with pytest.raises(FedwardError, match="unpacked first"):
        read_table(packed, Mapping())


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ([decimal.Decimal("1.1"), decimal.Decimal("1.10")], ["1.1", "1.10"]),
        ([1, 1.0, True], ["1", "1", "True"]),
        ([0.0, -0.0], ["0", "0"]),
    ],
)
def test_values_that_python_calls_equal_keep_their_own_text_in_any_order(values, expected):
    for step in (1, -1):
        table = read_table(Frame("t", pd.DataFrame({"x": values[::step]}, dtype=object)), Mapping())
        assert table.frame["x"].tolist() == expected[::step]


@pytest.mark.parametrize(
    "given", ["host=h password = SECRET", "jdbc:postgresql://h/d?password=SECRET", "jdbc:postgresql://u:SECRET@h/d"]
)
def test_a_password_in_what_is_no_url_is_not_printed(given):
    with pytest.raises(FedwardError, match="holds a password") as refused:
        locate(given)
    assert "SECRET" not in str(refused.value)
