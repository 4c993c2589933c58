"""Public model files: fetched by the coordinator, and read back at a site with no network and no pickle."""

from pathlib import Path
from typing import TYPE_CHECKING

from fedward.errors import FedwardError

if TYPE_CHECKING:
    import torch

CONFIG = "config.json"
WEIGHTS = "model.safetensors"
TOKENIZER = "tokenizer.json"


def fetch(backbone: str, file: str) -> Path:
    """One file of a model, from a folder of that name or else from the hub."""
    if Path(backbone).is_dir():
        if not (path := Path(backbone, file)).is_file():
            raise FedwardError(f"The backbone folder {backbone} has no {file}.")
        return path
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(backbone, file))
    except (OSError, ValueError) as error:
        raise FedwardError(
            f"The backbone '{backbone}' is not a folder, and its {file} cannot be downloaded: {error}\n"
            "Without internet access, set `backbone` to a folder that holds the model's files."
        ) from None


def save_weights(model: "torch.nn.Module", path: Path) -> None:
    """Matrices go in half precision. Vectors do not: a batch norm's variance can be outside its range."""
    from safetensors.torch import save

    weights = model.state_dict().items()
    path.write_bytes(save({name: (part.half() if part.ndim > 1 else part).contiguous() for name, part in weights}))


def load_weights(model: "torch.nn.Module", path: Path) -> None:
    """Fill and freeze `model`. The file may hold more than it needs, such as a classifier."""
    from safetensors.torch import load_file

    # A language model saved with its head has a prefix, and the first BERTs name a layer norm's parts otherwise.
    prefix = f"{getattr(model, 'base_model_prefix', '')}."
    weights = {
        name.removeprefix(prefix).replace("Norm.gamma", "Norm.weight").replace("Norm.beta", "Norm.bias"): part
        for name, part in load_file(path).items()
    }
    if missing := model.load_state_dict(weights, strict=False).missing_keys:
        raise FedwardError(f"{path} does not fit its model: it has no weights for {missing[0]}.")
    model.eval().requires_grad_(False)
