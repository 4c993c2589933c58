"""Everything that names a disease. Each folder here is found by name and loaded only when it is needed.

A folder may hold `presets/*.yaml`; `synth.py` with `write`, `DEFAULT_PATIENTS` and `DATA_NAME`; and `outcomes/*.py`.
Each of a generator's `VARIANTS` is a switch of its `write`, and its `DEMO_PATIENTS` is the size of the demo's cohort.
"""

from importlib import import_module
from pathlib import Path
from pkgutil import iter_modules
from types import ModuleType

from fedward.errors import FedwardError


def names() -> list[str]:
    return [module.name for module in iter_modules(__path__) if module.ispkg]


def generator(disease: str) -> ModuleType:
    if disease not in names():
        raise FedwardError(f"There is no synthetic cohort for '{disease}'. Choose from {', '.join(names())}.")
    return import_module(f"{__name__}.{disease}.synth")


def synthesise(disease: str, out: Path, *, patients: int | None = None, seed: int = 0, variant: str = "") -> None:
    module = generator(disease)
    if (patients is not None and patients < 1) or seed < 0:
        raise FedwardError("The number of patients must be at least 1, and the seed at least 0.")
    if variant and variant not in (known := getattr(module, "VARIANTS", ())):
        raise FedwardError(f"The {disease} cohort has no variant '{variant}'. It has {', '.join(known) or 'none'}.")
    module.write(out, patients=patients or module.DEFAULT_PATIENTS, seed=seed, **({variant: True} if variant else {}))
