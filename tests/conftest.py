import os

os.environ.setdefault("OMP_NUM_THREADS", "1")

import fedward_proto  # noqa: F401  switches Flower's telemetry off before any test imports it
