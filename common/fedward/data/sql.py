"""A table from a database: one query, in a read-only transaction that is rolled back."""

import os
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa

from fedward.data import cells
from fedward.data.findings import Problems
from fedward.data.sheet import Sheet
from fedward.data.typed import of_objects, typed_sheet
from fedward.errors import FedwardError
from fedward.location import PASSWORD_VARIABLE, Database
from fedward.study.mapping import Mapping

SQLITE = (".sqlite", ".sqlite3", ".db")
_FETCHED_ROWS, _FETCHES_A_BATCH = 500, 100
_CONNECT_SECONDS = 10


class Query(NamedTuple):
    name: str
    # A path is a SQLite file.
    database: Database | Path
    text: str


def open_query(query: Query, mapping: Mapping, problems: Problems) -> Sheet:
    import sqlalchemy  # slow to import

    source, rows, size = f"{query.database}, query '{query.name}'", 0, 0
    try:
        with _engine(query.database).connect() as connection:
            sqlite = connection.dialect.name == "sqlite"
            connection.exec_driver_sql("PRAGMA query_only = ON" if sqlite else "SET TRANSACTION READ ONLY")
            # As a subquery it can only select. The cursor takes one statement, so none can end the transaction.
            wrapped = f"SELECT * FROM (\n{query.text.strip().rstrip(';')}\n) fedward"
            result = connection.execution_options(stream_results=True, no_parameters=True).exec_driver_sql(wrapped)
            names = list(result.keys())
            columns: list[list[pa.Array]] = [[] for _ in names]
            for batch in _batches(result, len(names)):
                for parts, values in zip(columns, batch, strict=True):
                    parts.append(of_objects(values, mapping))
                    size += parts[-1].nbytes - 8 * len(values)  # less each text's offset
                rows += len(batch[0])
                cells.refuse_past_limits(source, rows, rows * len(names), size)
    except sqlalchemy.exc.DBAPIError as error:
        cause = " ".join(str(error.orig).split("\nLINE ")[0].split())
        advice = f" The password is read from {PASSWORD_VARIABLE}." if "password" in cause else ""
        raise FedwardError(f"{source}: {cause.rstrip('.')}.{advice}") from None
    text = [pa.chunked_array(parts, pa.large_string()) for parts in columns]
    return typed_sheet(source, f"query {query.name}", names, problems, lambda places: [text[at] for at in places])


def _batches(result: Any, width: int) -> Iterator[list[list[Any]]]:
    """Columns of values. Rows are fetched a few at a time, so that the garbage collector need not walk many."""
    fetched = result.partitions(_FETCHED_ROWS)
    while True:
        columns: list[list[Any]] = [[] for _ in range(width)]
        for rows in islice(fetched, _FETCHES_A_BATCH):
            for column, values in zip(columns, zip(*rows, strict=True), strict=True):
                column.extend(values)
        if not any(columns):
            return
        yield columns


def _engine(database: Database | Path) -> Any:
    from sqlalchemy import URL, NullPool, create_engine, exc, make_url

    try:
        if isinstance(database, Path):
            url = URL.create("sqlite", database=database.resolve().as_uri(), query={"mode": "ro", "uri": "true"})
        else:
            url = make_url(database.url).set(password=os.environ.get(PASSWORD_VARIABLE))
            if url.get_backend_name() not in ("postgres", "postgresql"):
                raise FedwardError(f"{database}: give a URL that starts with postgresql://, or a SQLite file's path.")
            options = {"connect_timeout": str(_CONNECT_SECONDS), "application_name": "fedward", **url.query}
            url = url.set(drivername="postgresql+psycopg", query=options)
        return create_engine(url, poolclass=NullPool)
    except (exc.ArgumentError, ValueError):
        raise FedwardError(f"{database} is not a URL such as postgresql://USER@HOST:5432/DATABASE.") from None
