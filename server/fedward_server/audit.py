"""What the coordinator can see of a run: an append-only log."""

import json
import os
from collections.abc import Iterator, Mapping
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from fedward.files import naming


class AuditLog:
    """One JSON object a line."""

    def __init__(self, folder: Path) -> None:
        self.path = folder / "audit.jsonl"

    def write(self, run_id: str, event: Mapping[str, object]) -> None:
        stamp = {"version": 1, "time": datetime.now(UTC).isoformat(timespec="seconds"), "run": run_id}
        with naming(self.path), self.path.open("a+b") as file:
            file.seek(max(file.tell() - 1, 0))
            torn = file.read(1) not in (b"", b"\n")  # by a full disk
            file.write((b"\n" if torn else b"") + json.dumps({**stamp, **event}).encode() + b"\n")
            file.flush()
            os.fsync(file.fileno())

    def write_once(self, run_id: str, event: Mapping[str, object]) -> None:
        """For an event that a crash may have kept out of the log."""
        if not any(event.items() <= found.items() for found in self.events(run_id)):
            self.write(run_id, event)

    def events(self, run_id: str) -> Iterator[dict[str, Any]]:
        """A run's events in order, without any line that was torn."""
        with suppress(FileNotFoundError), self.path.open("rb") as file:
            for line in file:
                with suppress(ValueError):
                    if (event := json.loads(line))["run"] == run_id:
                        yield event
