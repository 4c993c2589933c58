"""What `status` shows of a server or a site, from which its text, its page and its metrics are all made."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from fedward.progress import clock


class Panel(NamedTuple):
    """One study or data set. `share` fills a bar."""

    title: str
    facts: dict[str, str]
    share: float | None = None


class SiteRow(NamedTuple):
    name: str
    connected: bool
    awaited: str  # why, or nothing


class RunRow(NamedTuple):
    study: str
    id: str
    state: str
    epsilon: str
    report: Path | None


class Gauge(NamedTuple):
    """A Prometheus sample. One whose value is None is left out."""

    name: str
    help: str
    value: float | None
    labels: dict[str, str]


@dataclass
class View:
    title: str
    headline: str
    running: bool
    fields: dict[str, Any]  # for --json
    panels: list[Panel] = field(default_factory=list)
    sites: list[SiteRow] = field(default_factory=list)
    runs: list[RunRow] = field(default_factory=list)
    gauges: list[Gauge] = field(default_factory=list)

    def gauge(self, name: str, meaning: str, value: float | None, **labels: str) -> None:
        self.gauges.append(Gauge(name, meaning, value, labels))

    def as_json(self) -> dict[str, Any]:
        runs = [run._asdict() | {"report": run.report and str(run.report)} for run in self.runs]
        return {"running": self.running} | self.fields | {"runs": runs}

    def as_text(self) -> str:
        lines = [self.headline]
        if self.sites:
            lines.append(f"Connected: {', '.join(site.name for site in self.sites if site.connected) or 'nobody'}")
            lines.append(f"Absent:    {', '.join(site.name for site in self.sites if not site.connected) or 'nobody'}")
            lines += [f"Awaited:   {site.name}. {site.awaited}" for site in self.sites if site.awaited]
        for panel in self.panels:
            lines += ["", panel.title, *(f"  {name + ':':<13}{fact}" for name, fact in panel.facts.items())]
        lines += ["", "Runs" if self.runs else "There is no run yet."]
        for run in self.runs:
            cost = f"epsilon {run.epsilon}" if run.epsilon else ""
            lines.append("  " + "  ".join(filter(None, [run.study, run.id, run.state, cost, str(run.report or "")])))
        return "\n".join(lines)


def epsilon_in_words(epsilon: float | None) -> str:
    return "unbounded" if epsilon is None else f"{epsilon:.2f}"


def time_left(seconds: float | None, of: str) -> str:
    return "not yet known" if seconds is None else f"about {clock(seconds)} for {of}, at the pace so far"
