"""The messages between server and sites, and the Flower link that carries them."""

import os

# Flower reads these when it is imported, and only this package imports it. Nothing phones home.
os.environ["FLWR_TELEMETRY_ENABLED"] = "0"
os.environ["FLWR_DISABLE_UPDATE_CHECK"] = "1"
os.environ.setdefault("GRPC_VERBOSITY", "NONE")
