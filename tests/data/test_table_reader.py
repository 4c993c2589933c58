import csv
import datetime
import zipfile

import numpy as np
import openpyxl
import pandas as pd
import pytest

from fedward.data import cells
from fedward.data.table import read_table, write_csv
from fedward.errors import FedwardError
from fedward.study.mapping import Mapping, load_mapping, write_mapping

CLEAN = "patient_id,date,score,seen\n007,2020-12-31,2.5,1\n7,2021-01-02,,0\n12345678901234567890,2021-03-04,-1.25,1\n"
MEANING = [
    ("007", "2020-12-31", "2.5", "1.0"),
    ("7", "2021-01-02", "nan", "0.0"),
    ("12345678901234567890", "2021-03-04", "-1.25", "1.0"),
]


def parse(path, **settings):
    table = read_table(path, Mapping(**settings), required=["patient_id", "date", "score", "seen"])
    columns = table.ids("patient_id"), table.dates("date"), table.numbers("score"), table.yes_no("seen")
    table.problems.raise_any()
    return [tuple(map(str, row)) for row in zip(*columns, strict=True)]


@pytest.fixture
def read(tmp_path):
    def read(content, **settings):
        path = tmp_path / "table.csv"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return parse(path, **settings)

    return read


def dated(*dates):
    return CLEAN.replace("2020-12-31", dates[0]).replace("2021-01-02", dates[1]).replace("2021-03-04", dates[2])


def workbook(path, **sheets):
    book = openpyxl.Workbook()
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    book.save(path)
    return path


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", ";").replace(".", ","),
        CLEAN.replace(",", " , "),
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        "Export of 2 March, by ward\n\n" + CLEAN.replace("\n", ",,\n\n,,,\n"),
        "sep=;\n" + CLEAN.replace(",", ";"),
        CLEAN.replace("patient_id,date", " Patient ID ,DATE"),
        "\n".join(",".join(f'"{cell}"' for cell in line.split(",")[::-1]) for line in CLEAN.splitlines()),
        CLEAN.replace(",1\n", ",Yes\n").replace(",0\n", ",FALSE\n"),
        *(CLEAN.replace(",,", f",{mark},") for mark in ["NA", "n/a", "-", " ", "#N/A"]),
        dated("31.12.2020", "2.1.2021", "04.03.2021"),
        dated("12/31/2020", "1/2/2021 3:04 PM", "03/04/2021"),
        dated("31-Dec-2020", "2 January 2021", "04MAR2021"),
        dated("2020-12-31T23:59:00-05:00", "2021/01/02 00:00", "20210304"),
    ],
)
def test_a_file_means_the_same_however_it_is_saved(read, content):
    assert read(content) == MEANING


@pytest.mark.parametrize(
    ("content", "message", "settings"),
    [
        (dated("2020-12-31", "02/01/2021", "04/03/2021"), "row 3, column 'date'.*date_order", {"date_order": "dmy"}),
        (dated("31/12/20", "02/01/21", "04/03/21"), "row 2.*date_order", {"date_order": "dmy"}),
        (CLEAN.encode("utf-16"), "encoding", {"encoding": "utf-16"}),
        (("Größe\n" + CLEAN).encode("cp1252"), "encoding", {"encoding": "cp1252"}),
        (CLEAN.replace(",,", ",k.A.,"), "row 3, column 'score': 'k.A.'.*missing", {"missing": ["k.A."]}),
        (CLEAN.replace(",0\n", ",nein\n"), "row 3, column 'seen'.*codes", {"codes": {"seen": {"nein": False}}}),
        (
            CLEAN.replace("patient_id", "ID"),
            "no column 'patient_id'(?s:.*)patient_id: ID",
            {"columns": {"patient_id": "id"}},
        ),
    ],
)
def test_what_cannot_be_known_is_refused_until_the_setting_that_the_error_names_is_given(
    read, content, message, settings
):
    with pytest.raises(FedwardError, match=message):
        read(content)
    assert read(content, **settings) == MEANING


def test_a_mark_that_could_be_thousands_is_never_guessed(read):
    content = "patient_id;date;score;seen\na;2020-01-01;1,234;1\n"
    with pytest.raises(FedwardError, match=r"row 2.*decimal"):
        read(content)
    with pytest.raises(FedwardError, match=r"row 2.*decimal"):
        read(content.replace(",", "."))
    assert read(content, decimal=",")[0][2] == "1.234"
    assert read(content, thousands=",")[0][2] == "1234.0"


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (dated("2020-12-31", "2021-02-30", "2021-03-04"), "row 3, column 'date': '2021-02-30' is not a date"),
        (dated("31/12/2020", "13/01/2021", "03/14/2021"), "row 4.*in the order dmy"),
        (dated("2020-12-31", "2021-01-02", "2999-01-01"), "row 4.*in the future"),
        (dated("2020-12-31", "44198", "2021-03-04"), "row 3.*not a date"),
        (CLEAN.replace("2.5", "2,5"), "row 2: 5 cell.*where the header has 4"),
        (CLEAN[:-8], "row 4: 3 cell"),
        (CLEAN.replace("\n7,", '\n"7,'), "row 3.*quotation mark"),
        (CLEAN.replace("2.5", "inf"), "row 2.*not a number"),
        (CLEAN.replace("007", "ab 1").replace("\n7,", "\nAB1,"), "row 3.*'AB1' differs only in spaces or case.*row 2"),
        (CLEAN.replace("007", "1.23457E+19"), "row 2.*rounded"),
        (CLEAN.replace("007", ""), "row 2.*not an id"),
        (CLEAN.replace("\n", ",score\n"), "columns 3 and 5 are both named"),
        ("title\n\n" + CLEAN.replace("\n7,", "\n\n7,").replace("-1.25", "x"), "row 7, column 'score'"),
        ("", "empty"),
    ],
)
def test_a_bad_cell_is_named_by_file_row_and_cause(read, content, message):
    with pytest.raises(FedwardError, match=rf"table\.csv.*{message}"):
        read(content)


def test_one_error_lists_every_kind_of_problem_and_only_a_few_of_each(read):
    with pytest.raises(FedwardError) as error:
        read(CLEAN + "a,soon,high,1\n" * 100)
    assert str(error.value).count("'soon'") == str(error.value).count("'high'") == 5
    assert "95 more" in str(error.value)


def test_a_settled_mapping_keeps_other_rows_from_changing_how_a_date_is_read(tmp_path, read):
    read(dated("31/12/2020", "02/01/2021", "04/03/2021"))
    settled = read_table(tmp_path / "table.csv", Mapping(), required=["date"]).settled().model_dump()
    assert read(dated("2020-12-31", "02/01/2021", "04/03/2021"), **settled) == MEANING
    with pytest.raises(FedwardError, match="row 2"):
        read(dated("12/31/2020", "02/01/2021", "04/03/2021"), **settled)


def test_a_workbook_gives_what_its_csv_gives(tmp_path):
    rows = [
        ["Export"],
        [],
        [None, "patient_id", "date", "score", "seen"],
        [None, "007", datetime.date(2020, 12, 31), 2.5, True],
        [None, 7, datetime.datetime(2021, 1, 2, 9, 30), None, False],
        [None, "12345678901234567890", "2021-03-04", -1.25, 1],
    ]
    assert parse(workbook(tmp_path / "a.XLSX", about=[["Read me"]], visits=rows)) == MEANING
    assert parse(tmp_path / "a.XLSX", decimal=",") == MEANING
    path = workbook(tmp_path / "b.xlsx", old=rows[:4], new=rows)
    with pytest.raises(FedwardError, match=r"old, new.*sheet"):
        parse(path)
    assert parse(path, sheet="new") == MEANING
    with pytest.raises(FedwardError, match=r"(?s)sheet 'visits', row 7.*rounded.*#DIV/0!"):
        parse(workbook(tmp_path / "c.xlsx", visits=[*rows, [None, 12345678901234567890, None, "#DIV/0!"]]))


def test_dates_that_excel_converted_only_in_part_are_refused(tmp_path):
    rows = [["patient_id", "date", "score", "seen"], ["a", "31/12/2020", 1, 1], ["a", datetime.date(2021, 2, 1), 1, 1]]
    with pytest.raises(FedwardError, match=r"row 2.*swapped day and month"):
        parse(workbook(tmp_path / "a.xlsx", visits=rows))


def test_a_header_of_two_rows_names_each_column_by_group(tmp_path):
    path = workbook(tmp_path / "a.xlsx", eyes=[["id", "RNFL", None, "age"], [None, "mean", "upper"], [1, 90, 100, 60]])
    table = read_table(path, Mapping(header_rows=2), required=["id"])
    assert table.frame.to_dict("index") == {3: {"id": "1", "RNFL mean": "90", "RNFL upper": "100", "age": "60"}}


def test_text_keeps_its_line_breaks_quotes_and_accents(tmp_path):
    note = 'Pression élevée;\n"cupping", 0,7'
    write_csv(pd.DataFrame({"patient_id": ["a"], "text": [note]}), tmp_path / "notes.csv")
    assert read_table(tmp_path / "notes.csv", Mapping(), required=["text"]).text("text").tolist() == [note]


@pytest.mark.parametrize("limit", ["MAX_BYTES", "MAX_ROWS", "MAX_CELLS", "MAX_LINE_CHARACTERS"])
def test_a_table_past_a_limit_is_refused(read, monkeypatch, limit):
    monkeypatch.setattr(cells, limit, 3)
    with pytest.raises(FedwardError, match="limit"):
        read(CLEAN)


def test_a_workbook_that_would_unpack_past_a_limit_is_refused_unopened(tmp_path, monkeypatch):
    book = openpyxl.Workbook()
    book.active["A1"] = book.active["XFD1048576"] = 1
    book.save(tmp_path / "far.xlsx")
    with pytest.raises(FedwardError, match=r"limit.*cells"):
        parse(tmp_path / "far.xlsx")
    monkeypatch.setattr(cells, "MAX_BYTES", 100_000)
    with zipfile.ZipFile(tmp_path / "bomb.xlsx", "w", zipfile.ZIP_DEFLATED) as bomb:
        bomb.writestr("xl/sharedStrings.xml", " " * 200_000)
    with pytest.raises(FedwardError, match="unpacks"):
        parse(tmp_path / "bomb.xlsx")


def test_a_workbook_that_repeats_one_long_text_past_the_limit_is_refused(tmp_path):
    with zipfile.ZipFile(tmp_path / "bomb.xlsx", "w", zipfile.ZIP_DEFLATED) as bomb:
        bomb.writestr("xl/sharedStrings.xml", f"<sst><si><t>{'x' * 2**20}</t></si></sst>")
        bomb.writestr("xl/worksheets/sheet1.xml", "<w>" + '<row><c t="s"><v>0</v></c></row>' * 2000 + "</w>")
    with pytest.raises(FedwardError, match="unpacks"):
        parse(tmp_path / "bomb.xlsx")


def test_a_file_that_is_no_workbook_is_refused(tmp_path):
    (tmp_path / "a.xlsx").write_text(CLEAN)
    with pytest.raises(FedwardError, match="not a workbook"):
        parse(tmp_path / "a.xlsx")


def test_written_text_is_never_a_formula_and_numbers_stay_numbers(tmp_path):
    frame = pd.DataFrame({"id": ["=1+1", "@a", "-2+3", "-30", None], "value": [-1.5, 2, 3, 4, np.nan]})
    write_csv(frame, tmp_path / "out.csv")
    rows = list(csv.reader((tmp_path / "out.csv").read_text().splitlines()))
    assert rows[1:] == [["'=1+1", "-1.5"], ["'@a", "2.0"], ["'-2+3", "3.0"], ["-30", "4.0"], ["", ""]]


def test_a_mapping_survives_json_and_yaml(tmp_path):
    mapping = Mapping(codes={"a": {99: None, "no": 0}}, units={"a": -1}, tables={"b": Mapping(codes={"c": {1: "x"}})})
    write_mapping(mapping, tmp_path / "mapping.yaml")
    assert load_mapping(tmp_path / "mapping.yaml") == Mapping.model_validate(mapping.model_dump(mode="json")) == mapping
    assert mapping.for_table("b").codes == {"a": {"99": None, "no": "0"}, "c": {"1": "x"}}
