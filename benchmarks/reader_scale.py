"""CPU time and memory from a million visits to windows, by source, and to refuse input past a limit.

    python benchmarks/reader_scale.py [SOURCE ...]

A source is one of those below, a file that holds the cohort, or the URL of a PostgreSQL database in which the table
`benchmark_visits` may be made. Each runs in a fresh process. Its time leaves out fedward's imports and the database
server; its peak memory includes the imports.
"""

import multiprocessing
import os
import resource
import sqlite3
import sys
import tempfile
import time
import zipfile
from collections.abc import Callable
from contextlib import closing
from pathlib import Path

import openpyxl
import pandas as pd
import psycopg
import pyreadstat

from fedward.data import cells
from fedward.diseases.ms import synth
from fedward.errors import FedwardError
from fedward.inputs.visits.windows import read_windows
from fedward.location import PASSWORD_VARIABLE, Database, Frames, locate
from fedward.study.load import load_study
from fedward.study.mapping import Mapping

HEADER = "patient_id,visit_date,edss,relapse\n"
TABLE = "benchmark_visits"
CONSTANT = ["sex", "age_at_onset"]


def with_days(visits: pd.DataFrame) -> pd.DataFrame:
    return visits.assign(visit_date=visits["visit_date"].dt.date)


def sqlite(visits: pd.DataFrame, path: Path) -> None:
    with closing(sqlite3.connect(path)) as database:
        with_days(visits).to_sql(TABLE, database, index=False, chunksize=50_000)


def postgresql(visits: pd.DataFrame, url: str) -> None:
    types = {"f": "float8", "i": "int", "M": "date"}
    columns = ", ".join(f"{name} {types.get(kind.kind, 'text')}" for name, kind in visits.dtypes.items())
    with psycopg.connect(url, password=os.environ.get(PASSWORD_VARIABLE)) as connection:
        connection.execute(f"CREATE TABLE {TABLE} ({columns})")
        with connection.cursor().copy(f"COPY {TABLE} FROM STDIN (FORMAT csv)") as copy:
            copy.write(visits.to_csv(index=False, header=False))


def registry(visits: pd.DataFrame, folder: Path) -> None:
    """Tables of visits, patients and treatment episodes."""
    folder.mkdir()
    first, year = visits.drop_duplicates("patient_id"), pd.Timedelta(days=365)
    dates = {"birth_date": first["visit_date"] - 35 * year, "onset_date": first["visit_date"] - 5 * year}
    first[["patient_id", "sex"]].assign(**dates).to_csv(folder / "patients.csv", index=False)
    changes = visits.dropna(subset="dmt").drop_duplicates(["patient_id", "dmt"])
    episodes = changes[["patient_id", "dmt"]].assign(start_date=changes["visit_date"], stop_date=None)
    episodes.to_csv(folder / "treatments.csv", index=False)
    visits.drop(columns=[*CONSTANT, "disease_duration", "dmt"]).to_csv(folder / "visits.csv", index=False)


def long(visits: pd.DataFrame, path: Path) -> None:
    rows = visits.melt(["patient_id", "visit_date"], ["edss", "relapse", "t2_lesion_count"], "name", "value")
    rows.dropna().to_csv(path, index=False)


def too_many_rows(_: pd.DataFrame, path: Path) -> None:
    path.write_text(HEADER + "a,2020-01-01,2,0\n" * cells.MAX_ROWS)


def zip_bomb(_: pd.DataFrame, path: Path) -> None:
    with (
        zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as book,
        book.open("xl/sharedStrings.xml", "w") as part,
    ):
        for _ in range(cells.MAX_BYTES // 2**20 + 1):
            part.write(b" " * 2**20)


def far_cell(_: pd.DataFrame, path: Path) -> None:
    book = openpyxl.Workbook()
    book.active["A1"] = book.active["XFD1048576"] = 1
    book.save(path)


WRITERS: dict[str, Callable[[pd.DataFrame, Path], object]] = {
    "visits.csv": lambda visits, path: visits.to_csv(path, index=False),
    "visits.csv.gz": lambda visits, path: visits.to_csv(
        path, index=False, compression={"method": "gzip", "compresslevel": 3}
    ),
    "visits.parquet": lambda visits, path: visits.to_parquet(path),
    "visits.dta": lambda visits, path: visits.to_stata(path, write_index=False, convert_dates={"visit_date": "td"}),
    "visits.sav": lambda visits, path: pyreadstat.write_sav(with_days(visits), path),
    "visits.xpt": lambda visits, path: pyreadstat.write_xport(with_days(visits), path),
    "visits.sqlite": sqlite,
    "DataFrame": lambda visits, path: visits.to_parquet(path),
    "registry": registry,
    "long.csv": long,
    "too_many_rows.csv": too_many_rows,
    "zip_bomb.xlsx": zip_bomb,
    "far_cell.xlsx": far_cell,
}


def write(scratch: Path, sources: list[str]) -> None:
    visits = synth.cohort(124_000, 0)
    for source in sources:
        if source in WRITERS:
            WRITERS[source](visits, scratch / source)
        elif isinstance(locate(source), Database):
            postgresql(visits, source)


def measure(scratch: Path, source: str) -> None:
    study, place = load_study("ms"), scratch / source if source in WRITERS else locate(source)
    data = Frames({"visits": pd.read_parquet(place)}) if source == "DataFrame" else place
    query = f"SELECT * FROM {TABLE}" if source.endswith(".sqlite") or isinstance(data, Database) else None
    mapping = Mapping(query=query, long={"name": "name", "value": "value"} if source == "long.csv" else None)
    began = time.process_time()
    try:
        counts = read_windows(study, data, mapping).findings.counts
        result = f"{counts['Visits']:,} visits, {counts['Windows']:,} windows"
    except FedwardError as error:
        result = f"refused: {str(error).removeprefix(f'{place} ')}"
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    print(f"{source:18} {time.process_time() - began:5.1f} s {peak:5.0f} MB  {result}", flush=True)


def apart(work: Callable[..., None], *arguments: object) -> None:
    process = multiprocessing.get_context("spawn").Process(target=work, args=arguments)
    process.start()
    process.join()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        apart(write, Path(folder), chosen := sys.argv[1:] or list(WRITERS))
        for each in chosen:
            apart(measure, Path(folder), each)
