"""Build a study's public assets in a process that then ends, so that the backbones' memory is free for the sites."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

from fedward.study.schema import Study, VerticalStudy


def prefetch(study: Study) -> None:
    """This only fills the cache. If it fails, enrolment tries again and says why."""
    if isinstance(study, VerticalStudy) and any(m.kind in ("text", "image") for m in study.modalities.values()):
        command = [sys.executable, "-P", "-m", __name__]
        subprocess.run(command, input=study.model_dump_json().encode(), capture_output=True, check=False)


if __name__ == "__main__":
    from fedward.data.assets import fetch_assets

    with tempfile.TemporaryDirectory() as scratch:
        fetch_assets(VerticalStudy.parse(json.load(sys.stdin), "The study"), Path(scratch))
