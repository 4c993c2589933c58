"""The real executables as real processes, forked from one that has already imported torch, so a start is cheap."""

import ctypes
import gc
import importlib
import multiprocessing
import os
import sys
import threading

_CLONE_NEWNET = 0x40000000

CONTEXT = multiprocessing.get_context("forkserver")
_preloaded = []


def preload(*modules):
    """Name more modules for the warm process to import. It starts with the first child."""
    _preloaded.extend(modules)
    CONTEXT.set_forkserver_preload(_preloaded)


preload("fedward_client.cli", "fedward_client.service", "fedward_server.cli", "fedward_server.runs")
preload("fedward.reports.metrics", "fedward.reports.report", "torch._dynamo")


def start(package, arguments, log, *, namespace=None, before=None):
    """Run `python -m package arguments`, with its output appended to `log`. It calls `before` first."""
    process = CONTEXT.Process(target=_main, args=[package, list(map(str, arguments)), log, namespace, before])
    process.start()
    return process


def kill(process):
    process.kill()
    process.join()


def _main(package, arguments, log, namespace, before):
    gc.freeze()  # or each collection walks, and so copies, all that the warm process imported
    with log.open("ab") as output:
        os.dup2(output.fileno(), 1)
        os.dup2(output.fileno(), 2)
    if namespace and ctypes.CDLL(None).setns(os.open(f"/run/netns/{namespace}", os.O_RDONLY), _CLONE_NEWNET):
        raise OSError(f"Cannot enter the network namespace {namespace}.")
    threading.Thread(target=lambda: (multiprocessing.parent_process().join(), os._exit(1)), daemon=True).start()
    if before:
        before()
    sys.argv = [package, *arguments]
    importlib.import_module(f"{package}.cli").main()
