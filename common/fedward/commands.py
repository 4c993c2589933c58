"""What the three executables share: options, and errors as messages."""

import io
import os
import signal
import sqlite3
import sys
import threading
from pathlib import Path
from typing import Annotated, Any

import typer

from fedward.errors import FedwardError
from fedward.location import Database, locate
from fedward.startup import start_process


def _data(given: str) -> Path | Database:
    if isinstance(data := locate(given), Path) and not data.exists():
        raise typer.BadParameter(f"Path '{given}' does not exist.")
    return data


StudyArgument = Annotated[str, typer.Argument(metavar="STUDY", help="A preset's name or a YAML file.")]
# A Path or a Database. Typer takes no union.
DataOption = Annotated[
    Any, typer.Option("--data", metavar="PATH", parser=_data, help="A table, a folder of tables, or a database's URL.")
]
MappingOption = Annotated[Path | None, typer.Option("--mapping", help="Your column names and codes.", exists=True)]
RoundsOption = Annotated[int | None, typer.Option("--rounds", min=1, help="The round budget. Default: the study's.")]
SetOption = Annotated[list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Change a study setting.")]
PrevalenceOption = Annotated[
    float | None, typer.Option(min=1e-6, max=1 - 1e-6, help="The event rate among these patients, if it differs.")
]
# A simulation holds the other end of its processes' input, so they end with it however it dies.
TetheredOption = Annotated[bool, typer.Option("--exit-with-input", hidden=True)]


def make_app(summary: str) -> typer.Typer:
    return typer.Typer(
        help=f"{summary} Research software, not a medical device.",
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
    )


def run_app(app: typer.Typer) -> None:
    for stream in (sys.stdout, sys.stderr):  # an ASCII locale must not stop or garble a note that names a patient
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding="utf-8", errors="backslashreplace")
    start_process()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(128 + signal.SIGTERM))
    try:
        app()
    except (FedwardError, sqlite3.Error) as error:
        sys.exit(f"Error: {error}")
    except OSError as error:
        sys.exit(f"Error: {error.filename}: {error.strerror}." if error.filename else f"Error: {error}")


def exit_with_input() -> None:
    def watch() -> None:
        while os.read(0, 1):
            pass
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()
