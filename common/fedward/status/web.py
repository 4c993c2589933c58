"""`status --http`: one read-only page, the runs' reports, and /metrics."""

import ipaddress
import logging
import secrets
import socket
import sqlite3
from collections.abc import Callable, Iterable
from datetime import datetime

import jinja2
import uvicorn
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, generate_latest
from prometheus_client import Gauge as PrometheusGauge
from starlette.applications import Starlette
from starlette.middleware import Middleware
from starlette.middleware.trustedhost import TrustedHostMiddleware
from starlette.requests import Request
from starlette.responses import HTMLResponse, PlainTextResponse, Response
from starlette.routing import Route

from fedward.enrolment.kit import split_address
from fedward.errors import FedwardError
from fedward.status.view import Gauge, View

_HEADERS = {"Cache-Control": "no-store", "Referrer-Policy": "no-referrer", "X-Frame-Options": "DENY"}
_TEMPLATES = jinja2.Environment(loader=jinja2.PackageLoader("fedward.status", ""), autoescape=True)

log = logging.getLogger("fedward")


def serve(look: Callable[[], View], address: str, *, private_reports: bool) -> None:
    """`address` is PORT, on loopback, or HOST:PORT.

    Every user of a machine can reach its loopback, so `private_reports` open only with a key that is printed here.
    """
    host, port = split_address(f"127.0.0.1:{address}" if address.isdecimal() else address)
    look()  # a wrong folder is an error now, and not on the page
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        raise FedwardError(f"Cannot listen on {address}: {error.strerror}. Choose another --http.") from None
    local = ipaddress.ip_address(listener.getsockname()[0]).is_loopback
    name, key = f"[{host}]" if ":" in host else host, secrets.token_urlsafe(16) if private_reports else ""
    if not local:
        log.warning("Whoever reaches %s can read the page. It has no password and no TLS.", address)
    print(f"The page is http://{name}:{port}/{key and f'?key={key}'} and the metrics are at /metrics.", flush=True)
    # Without the check of the host's name, a web page in the operator's browser could read this one (DNS rebinding).
    app = application(look, key, hosts=[name, "127.0.0.1", "localhost"] if local else ["*"])
    config = uvicorn.Config(app, log_level="error", lifespan="off", ws="none", server_header=False)
    uvicorn.Server(config).run([listener])


def application(look: Callable[[], View], key: str, *, hosts: list[str]) -> Starlette:
    def has_key(request: Request) -> bool:
        return not key or secrets.compare_digest(request.query_params.get("key", "").encode(), key.encode())

    def page(request: Request) -> Response:
        given = {"unlocked": has_key(request), "key": key, "now": datetime.now().astimezone()}
        return HTMLResponse(_TEMPLATES.get_template("status.html.j2").render(view=look(), **given), headers=_HEADERS)

    def metrics(_: Request) -> Response:
        view = look()
        running = Gauge("running", "1 if the server or the site's client is running.", view.running, {})
        return Response(exposition([running, *view.gauges]), media_type=CONTENT_TYPE_LATEST)

    def report(request: Request) -> Response:
        if not has_key(request):
            return PlainTextResponse("A report needs the link that `status --http` printed.", 403)
        for run in look().runs:  # so that no path comes from the request
            if run.report and request.path_params == {"study": run.study, "run": run.id}:
                return HTMLResponse(run.report.read_bytes(), headers=_HEADERS)
        return PlainTextResponse("There is no such report.", 404)

    def trouble(_: Request, error: Exception) -> Response:
        log.error("%s", error)
        return PlainTextResponse("The folder cannot be read. The output of `status --http` says why.", 503)

    return Starlette(
        routes=[Route("/", page), Route("/metrics", metrics), Route("/runs/{study}/{run}/report.html", report)],
        middleware=[Middleware(TrustedHostMiddleware, allowed_hosts=hosts, www_redirect=False)],
        exception_handlers=dict.fromkeys([FedwardError, OSError, sqlite3.Error], trouble),
    )


def exposition(gauges: Iterable[Gauge]) -> bytes:
    registry, families = CollectorRegistry(), dict[str, PrometheusGauge]()
    for name, meaning, value, labels in gauges:
        if value is not None:
            if name not in families:
                families[name] = PrometheusGauge(name, meaning, list(labels), namespace="fedward", registry=registry)
            (families[name].labels(**labels) if labels else families[name]).set(value)
    return generate_latest(registry)
