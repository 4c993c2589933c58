"""Write a model as ONNX. The file is run before it is written, and must give the network's risks."""

import logging
import warnings
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import torch

from fedward.errors import FedwardError
from fedward.export.card import card
from fedward.export.networks import Whole, whole
from fedward.files import write_atomic
from fedward.training.trained import Model

OPSET = 18
_TOLERANCE = 1e-5


def export(model: Model, path: Path) -> None:
    network, random = whole(model), np.random.default_rng(0)
    proto = _traced(network, network.made_up(3, random))
    for part in [proto.graph, *proto.graph.node, *proto.graph.input, *proto.graph.output, *proto.graph.value_info]:
        part.ClearField("metadata_props")  # they hold this machine's paths
    onnx.helper.set_model_props(proto, fields := card(model))
    proto.doc_string = " ".join(fields[key] for key in ("intended_use", "label_rule", "privacy"))
    content = proto.SerializeToString()
    session = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])
    if any(isinstance(given.shape[0], int) for given in session.get_inputs()):  # `len` of a tensor does that
        raise FedwardError("This model cannot be exported: one of its networks fixes the number of samples.")
    for count in (1, 16):
        given = network.made_up(count, random)
        expected = network(*map(torch.tensor, given.values()))
        if not np.allclose(session.run(None, given), torch.stack(expected), rtol=0, atol=_TOLERANCE):
            raise FedwardError(f"torch {torch.__version__} exported a file with other risks, so it was not written.")
    write_atomic(path, content, secret=model.stays_local)


def _traced(network: Whole, example: dict[str, np.ndarray]) -> onnx.ModelProto:
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    samples = torch.export.Dim("samples")
    with warnings.catch_warnings(action="ignore"):  # they are about torch's own LSTM and internals
        program = torch.onnx.export(
            network,
            tuple(map(torch.tensor, example.values())),
            input_names=list(example),
            output_names=list(network.outputs),
            dynamic_shapes=(tuple({0: samples} for _ in example),),
            opset_version=OPSET,
            verbose=False,
        )
    assert program
    return program.model_proto
