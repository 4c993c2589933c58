"""Where a site trains and runs its backbones. Noise is drawn on the CPU either way."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import torch

from fedward.errors import FedwardError

_site_device = ContextVar("site_device", default="")

log = logging.getLogger("fedward")


@contextmanager
def backbones_on(device: str) -> Iterator[None]:
    token = _site_device.set(device)
    try:
        yield
    finally:
        _site_device.reset(token)


def backbone_device() -> str:
    """The site's device. Away from a site, as in `predict`, it is FEDWARD_DEVICE or else `auto`."""
    return _site_device.get() or choose_device(os.environ.get("FEDWARD_DEVICE") or "auto")


def choose_device(name: str) -> str:
    """`auto` is the first GPU that works, or else the CPU. `cuda` is the first GPU that works."""
    if name == "cpu":
        return name
    # The count comes from the driver, so it includes cards that this build of torch cannot use.
    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    choices = {"auto": gpus, "cpu": []} | {gpu: [gpu] for gpu in gpus}
    if gpus:
        choices["cuda"] = gpus
    if name not in choices:
        raise FedwardError(f"There is no device '{name}' here. Choose from {', '.join(choices)}.")
    for gpu in choices[name]:
        if not (fault := _fault(gpu)):
            return gpu
        problem = f"torch {torch.__version__} cannot use {gpu}: {fault}"
        if name != "auto" and gpu == choices[name][-1]:
            raise FedwardError(f"{problem}\nUse --device cpu, or install a build of torch for this card and driver.")
        log.warning("Passing over a GPU. %s", problem)
    return "cpu"


def _fault(device: str) -> str | None:
    """Why an allocation, a product and a backward pass fail on the device, if they do."""
    try:
        weights = torch.ones(8, 8, device=device, requires_grad=True)
        with torch.enable_grad():
            (gradient,) = torch.autograd.grad((weights @ weights).sum(), weights)
        found = gradient.cpu()  # a kernel's error shows only when its result is awaited
    except Exception as error:  # torch raises RuntimeError, AssertionError and types of its own
        return str(error).strip().partition("\n")[0] or type(error).__name__
    if not torch.equal(found, torch.full_like(found, 16)):
        return "a matrix product came out wrong."
    return None
