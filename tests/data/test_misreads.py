"""Cells and mappings that could be read as something else: each gets the right value, or an error that names it."""

import datetime
import os
import subprocess
import sys
import zipfile

import numpy as np
import openpyxl
import pytest

from fedward.data.table import read_table
from fedward.errors import FedwardError
from fedward.inputs.check import check_data
from fedward.inputs.visits.windows import read_windows
from fedward.study.load import load_study, parse_study
from fedward.study.mapping import Mapping
from fedward.study.settings import parse_yaml

EYES = parse_study(
    {
        "name": "eyes",
        "event_rate": 0.3,
        "sample_key": "eye",
        "modalities": {"clinic": {"kind": "table", "numeric": {"iop": {"centre": 17, "scale": 4, "max": 80}}}},
        "sites": [{"holds": ["clinic"]}, {"holds": ["labels"]}],
    },
    "eyes",
)
MS = load_study("ms")


def mapping(text):
    return Mapping.parse(parse_yaml(text or "{}", "mapping"), "mapping")


@pytest.fixture
def column(tmp_path):
    """Parse one column, given as cells between bars. A missing value comes back as None."""

    def parse(kind, cells, settings="", *levels, **options):
        (tmp_path / "t.csv").write_text("patient_id\tx\n" + "".join(f"a\t{cell}\n" for cell in cells.split("|")))
        table = read_table(tmp_path / "t.csv", mapping(settings), required=["patient_id", "x"])
        found = getattr(table, kind)("x", *(dict.fromkeys(each.split(), ()) for each in levels), **options)
        table.problems.raise_any()
        if kind == "dates":
            return [day and day.isoformat() for day in found.tolist()]
        return [None if value != value else value for value in found.tolist()]

    return parse


def folder(path, **tables):
    for name, text in tables.items():
        (path / f"{name}.csv").write_text(text.replace("|", "\n"), encoding="utf-8")
    return path


def test_a_mark_is_missing_only_where_it_cannot_be_a_value(column):
    assert column("numbers", "NAT|Null|-|2") == [None, None, None, 2]
    assert column("categories", "NA|EU|NULL", "", "EU NA") == [1, 0, None]
    assert column("categories", "-|+|++|?", "", "- + ++") == [0, 1, 2, None]
    assert column("categories", "none|a|-9", "missing: [none, -9]", "none a") == [0, 1, None]
    assert column("text", "Nan|Nat|Na|NA") == ["Nan", "Nat", "Na", ""]
    assert column("yes_no", "yes|no|-") == [1, 0, None]
    with pytest.raises(FedwardError, match="'NAT' is none of"):
        column("categories", "IFN|NAT", "", "ifn natalizumab")


@pytest.mark.parametrize(
    ("cells", "settings"), [("+|-|0", "codes: {x: {+: 1}}"), ("yes|-", ""), ("x|-", "codes: {x: {x: 1}}")]
)
def test_a_dash_that_could_mean_no_is_asked_about(column, cells, settings):
    with pytest.raises(FedwardError, match=r"row 3.*'-' could be a value"):
        column("yes_no", cells, settings)
    assert column("yes_no", cells, "codes: {x: {+: 1, x: 1, '-': 0}}")[:2] == [1, 0]


def test_a_dash_that_was_accepted_stays_missing_whoever_leaves_the_export(tmp_path):
    table = read_table(folder(tmp_path, t="x|yes|no|-") / "t.csv", Mapping(), required=["x"])
    table.yes_no("x")
    later = read_table(folder(tmp_path, t="x|yes|-") / "t.csv", Mapping(**table.decided()), required=["x"])
    assert np.isnan(later.yes_no("x")[1]) and not later.problems.lines


@pytest.mark.parametrize(
    ("cells", "settings", "expected"),
    [
        ("077|77|63|77.00", "missing: [077]", [None, None, 63, None]),
        ("99|099|99.000|9.9|990", "missing: [99.00]", [None, None, None, 9.9, 990]),
        ("-9,0|-09|0,9", "missing: [-9]", [None, None, 0.9]),
        ("1,000|1", "{missing: [1], thousands: ','}", [1000, None]),
        ("010|8|1.10|1.1", "codes: {x: {010: 1, 1.10: 2, 1.1: 3}}", [1, 8, 2, 3]),
        ("1,5|low|on", "codes: {x: {low: 0.25, on: 1}}", [1.5, 0.25, 1]),
        ("900000000000012004|900000000000012005", "missing: [900000000000012004]", [None, 900000000000012005.0]),
    ],
)
def test_codes_match_as_typed_and_numbers_by_value(column, cells, settings, expected):
    assert column("numbers", cells, settings) == expected


def test_levels_that_are_numbers_match_by_value_and_keep_their_text(column):
    assert column("categories", "01|2.00|10|1.0", "", "1 2 10") == [0, 1, 2, 0]
    assert column("categories", "A|a", "codes: {x: {A: one, a: two}}", "one two") == [0, 1]
    study = load_study("ms", ["features.grade={kind: category, levels: [010, 1.10, 2]}", "window=010"])
    assert list(study.features["grade"].levels) == ["010", "1.10", "2"] and study.window == 10


def test_headers_that_differ_in_a_sign_differ_and_an_exact_name_wins(tmp_path):
    path = folder(tmp_path, t="CD4-,CD4+,CD4 %,IL-6,V11,V1.1,Score,score|1,2,3,4,5,6,7,8") / "t.csv"
    names = {"plus": "cd4+", "minus": "cd4-", "share": "cd4%"}
    table = read_table(
        path, Mapping(columns=names), optional=[*names, "cd4", "il6", "v1_1", "score"], keep_others=False
    )
    assert table.frame.iloc[0].to_dict() == {
        "plus": "2",
        "minus": "1",
        "share": "3",
        "il6": "4",
        "v1_1": "6",
        "score": "8",
    }


@pytest.mark.parametrize(
    ("cells", "settings"),
    [
        ("15JAN20|15JAN2020:08:30:00|20200115083000|202001150830+0100|2020-Jan-15|Jan 15, 20", ""),
        ("15.1.20|15-Jan-20|15012020", "date_order: dmy"),
        ("1/15/20|01152020", "date_order: mdy"),
        ("20-01-15|20/Jan/15", "date_order: ymd"),
        ("150120|2020-01-15", "date_format: '%d%m%y'"),
        ("15.01.2020 23:30 -0500", "date_format: {x: '%d.%m.%Y %H:%M %z'}"),
        ("43845|43845.75", "date_format: excel"),
        ("21929", "date_format: sas"),
    ],
)
def test_each_way_to_write_a_date_gives_the_same_day(column, cells, settings):
    assert set(column("dates", cells, settings)) == {"2020-01-15"}


def test_a_birth_is_in_the_past_and_may_lack_its_day(column):
    found = column("dates", "02/04/55|1985|1985-04", "date_order: dmy", long_ago=True)
    assert found == ["1955-04-02", "1985-07-02", "1985-04-15"]


def test_a_date_order_that_nothing_showed_does_not_settle_two_digit_years(tmp_path, column):
    settled = read_table(folder(tmp_path, t="x|2020-01-15") / "t.csv", Mapping()).decided()["date_order"]
    with pytest.raises(FedwardError, match="more than one order"):
        column("dates", "15/01/20", f"date_order: {settled}")


def test_placeholders_and_the_dates_that_a_mapping_names_are_no_dates(column):
    marks = "1899-12-30|01.01.1900|1900-01-00|0000-00-00|12/31/9999|1753-01-01 00:00:00|0001-01-01|00:00:00"
    assert set(column("dates", marks)) == {None}
    assert column("dates", "31.12.2020|01.02.1999 00:00", "missing: [1999-02-01]") == ["2020-12-31", None]
    with pytest.raises(FedwardError, match="day 0"):
        column("dates", "1970-01-01")
    assert column("dates", "01JAN1970", "codes: {x: {1970-01-01: 1970-01-01}}") == ["1970-01-01"]
    assert column("dates", "1970-01-01", long_ago=True) == ["1970-01-01"]


def test_a_placeholder_is_no_visit_and_a_row_of_totals_no_patient(tmp_path):
    folder(tmp_path, visits="patient_id,visit_date,edss,relapse|a,1900-01-01,2,0|Sum,2020-01-01,2,0|Total (n=2),,4,0")
    with pytest.raises(FedwardError, match=r"^[^\n]*row 2.*'1900-01-01' is no date[^\n]*$"):
        read_windows(MS, tmp_path, Mapping(), labelled=False)
    found = read_windows(MS, tmp_path, mapping("missing: [1900-01-01]"), labelled=False)
    assert found.visits.ids.tolist() == ["Sum"] and sum("left out 1 row" in note for note in found.findings.notes) == 2
    checked = check_data(EYES, folder(tmp_path, clinic="patient_id,iop|a,10|b,20|Mean,15"), Mapping())
    assert checked.patients.index.tolist() == ["a", "b"]


@pytest.mark.parametrize("result", ["<v />", "<v>0</v>"])
def test_a_formula_that_was_never_worked_out_is_refused_where_it_is_read(tmp_path, result):
    book = openpyxl.Workbook()
    for row in [[], [None, "day", "x", "other"], [None, datetime.date(2020, 1, 1), 1, "=1"], [None, None, "=1+0"]]:
        book.active.append(row)
    book.save(tmp_path / "made.xlsx")
    with zipfile.ZipFile(tmp_path / "made.xlsx") as made, zipfile.ZipFile(tmp_path / "t.xlsx", "w") as changed:
        for name in made.namelist():
            changed.writestr(name, made.read(name).decode().replace("<v />", result).replace("<v></v>", result))
    table = read_table(tmp_path / "t.xlsx", Mapping(), required=["x"])
    assert table.numbers("x")[0] == 1
    (problem,) = table.problems.lines
    assert "row 4, column 'x'" in problem and "save it" in problem


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("tables: {clinics: {}}", "'clinics'.*Did you mean 'clinic'"),
        ("tables: {clinic: {columns: {eye: Sid}}}", "no column 'Sid'"),
        ("columns: {eye: Side, date: Seen on}", "no column 'Seen on'"),
        ("columns: {eye: Side}", "labels.csv.*no column 'Side'"),
        ("columns: {date: Seen}", "labels.csv has a column date"),
        ("units: {IOP: 0.5}", "'IOP'.*Did you mean 'iop'"),
        ("tables: {labels: {codes: {iop: {99: null}}}}", "'iop', which this study does not read there"),
        ("tables: {clinic: {codes: {eye: {R: OD}}}}", "gives `codes` for eye"),
        ("units: {label: 2}", "`units` for label, which takes none"),
        ("tables: {clinic: {sheet: Eyes}}", "no workbook"),
        ("tables: {clinic: {rows: {Side: left}}}", "no row has"),
        ("file: clinic.csv", "under `tables.NAME`"),
    ],
)
def test_a_key_of_a_mapping_that_matches_nothing_is_an_error(tmp_path, settings, message):
    folder(
        tmp_path,
        labels="patient_id,eye,label,date|a,OD,1,2020-03-01",
        clinic="patient_id,Side,Seen,IOP|a,OD,2020-02-01,26",
    )
    with pytest.raises(FedwardError, match=f"(?s){message}"):
        check_data(EYES, tmp_path, mapping(settings))


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ("P7,OD,1|P-008,OS,1", "row 2.*'P7'.*'P-007'"),
        ("P-007,od,1|12.0,OS,1", "'12.0'.*'12'.*'od'.*'OD'"),
        ("P-007,R,1|P-007,L,1", "'R', 'L', and labels.csv as 'OD', 'OS'"),
    ],
)
def test_ids_and_sample_keys_must_be_written_alike_in_a_folders_tables(tmp_path, rows, message):
    folder(tmp_path, labels="patient_id,eye,label|P-007,OD,1|P-007,OS,0|12,OD,0", clinic=f"patient_id,eye,iop|{rows}")
    with pytest.raises(FedwardError, match=f"(?s){message}"):
        check_data(EYES, tmp_path, Mapping())


def test_repeated_notes_are_summed_up(tmp_path):
    rows = "|".join(f"p{number},999" for number in range(300))
    found = check_data(EYES, folder(tmp_path, clinic=f"patient_id,iop|{rows}|q,"), Mapping()).findings["clinic"]
    assert len(found.notes) == 2 and "299 more rows" in found.notes[0] and len(found.details) == 301


def test_a_file_that_is_given_is_the_visit_table_whatever_file_the_mapping_names(tmp_path):
    header = "patient_id,visit_date,edss,relapse"
    folder(tmp_path, visits=f"{header}|old,2020-01-01,2,0", fresh=f"{header}|new,2020-01-01,2,0")
    found = read_windows(MS, tmp_path / "fresh.csv", mapping("tables: {visits: {file: visits.csv}}"), labelled=False)
    assert found.visits.ids.tolist() == ["new"]


def test_eyes_under_another_header_or_in_two_spellings_are_not_merged_or_parted(tmp_path):
    with pytest.raises(FedwardError, match=r"(?s)no column 'eye'.*eye: Laterality"):
        check_data(EYES, folder(tmp_path, clinic="patient_id,Laterality,iop|a,OD,26|a,OS,14"), Mapping())
    with pytest.raises(FedwardError, match="'od' differs from another row's"):
        check_data(EYES, folder(tmp_path, clinic="patient_id,eye,iop|a,OD,26|b,od,14"), Mapping())


def test_a_message_names_its_patient_in_an_ascii_locale():
    code = "from fedward.commands import run_app; run_app(lambda: print(chr(196)))"
    ascii_only = os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    assert subprocess.check_output([sys.executable, "-c", code], env=ascii_only).decode() == "Ä\n"
