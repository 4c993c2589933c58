"""The `status` command, which the server and a site share."""

import json
from collections.abc import Callable
from typing import Annotated

import typer

from fedward.errors import FedwardError
from fedward.status.view import View

HttpOption = Annotated[
    str | None,
    typer.Option(metavar="PORT", help="Serve a read-only page and /metrics, on loopback unless you give HOST:PORT."),
]


def show(look: Callable[[], View], *, as_json: bool, http: str | None, private_reports: bool = False) -> None:
    if http is None:
        return print(json.dumps(look().as_json()) if as_json else look().as_text())
    if as_json:
        raise FedwardError("Give --json or --http, not both.")
    from fedward.status import web

    web.serve(look, http, private_reports=private_reports)
