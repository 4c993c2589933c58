import gc
import os
import tempfile

import pytest

os.environ.setdefault("OMP_NUM_THREADS", "1")

import fedward_proto  # noqa: F401  switches Flower's telemetry off before any test imports it
from fedward.startup import keep_freed_memory

_state = tempfile.TemporaryDirectory(prefix="fedward-state-")  # for the server's record of withdrawn certificates
os.environ["XDG_STATE_HOME"] = _state.name

# These run hundreds of federations and never look at a plot. Drawing would take a quarter of their time.
_WITHOUT_PLOTS = ("privacy/", "test_recovery", "test_restored", "test_study_life", "test_server_folder")
_WITHOUT_PLOTS += ("test_decoders", "test_study_size", "test_training", "test_link", "test_papers")


def pytest_collection_finish():
    """The libraries are loaded. As in the executables, no garbage collection looks at them again."""
    gc.collect()
    gc.freeze()
    keep_freed_memory()


def pytest_sessionfinish():
    gc.unfreeze()


@pytest.fixture(autouse=True)
def _no_drawing(request, monkeypatch):
    if any(name in request.node.nodeid.split("::")[0] for name in _WITHOUT_PLOTS):
        monkeypatch.setattr("fedward.reports.plots.plot", lambda *_, **__: "<svg></svg>")
