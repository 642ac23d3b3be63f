"""Export networks to ONNX, and quantise them to int8 for CPU inference."""

import os
from ast import literal_eval
from collections.abc import Iterable, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING

import numpy as np
import torch
from numpy.typing import NDArray

if TYPE_CHECKING:  # recipes that export nothing run without it
    import onnx

_INPUT_NAME = "images"
# The backbone and the decoder. The output heads stay in floating point: they are cheap, and
# rounding errors in them change grades.
_QUANTISED_MODULE_PREFIXES = ("trunk.", "to_")


def convert_to_onnx(
    network: torch.nn.Module,
    example: torch.Tensor,
    input_name: str,
    output_names: Sequence[str],
    opset_version: int | None = None,
) -> "onnx.ModelProto":
    """Convert a network to an ONNX model with a dynamic batch size.

    Args:
        network: Module with one input. It is put in evaluation mode.
        example: Input batch that fixes the dtype and every other dimension.
        input_name: Name of the model's input.
        output_names: Names of the model's outputs.
        opset_version: ONNX operator set; None selects torch's default.

    Returns:
        The model. Each node's name starts with the path of the submodule that it came from.
    """
    program = torch.onnx.export(
        network.eval(),
        (torch.cat([example[:1]] * 2),),  # torch.export would treat a size of 1 as constant
        input_names=[input_name],
        output_names=output_names,
        opset_version=opset_version,
        dynamic_shapes=({0: "batch"},),
        verbose=False,
    )
    assert program is not None
    for node in program.model.graph:
        scopes = literal_eval(node.metadata_props.get("pkg.torch.onnx.name_scopes", "[]"))
        node.name = "/".join([*scopes[-2:-1], str(node.name)])
        node.metadata_props.clear()  # it holds stack traces, with this machine's paths
    return program.model_proto


def export_onnx(network: torch.nn.Module, path: Path, example: torch.Tensor) -> None:
    """Write a network as ONNX, with the input "images".

    Args:
        network: Module that returns logits, or a NamedTuple whose fields name the outputs.
        path: File to write.
        example: Input batch, as for `convert_to_onnx`.
    """
    with torch.no_grad():
        output_names = getattr(network.eval()(example), "_fields", ["logits"])
    model = convert_to_onnx(network, example, _INPUT_NAME, output_names)
    path.write_bytes(model.SerializeToString())


def export_int8_onnx(
    network: torch.nn.Module, path: Path, calibration_batches: Iterable[NDArray[np.uint8]]
) -> None:
    """Write a slice network as statically quantised ONNX.

    Args:
        network: `SeverityNetwork` or `Format1Network`.
        path: File to write.
        calibration_batches: Preprocessed slices of shape (N, 2, size, size), which set the
            activation ranges.
    """
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # read once, at import
    import onnx
    from onnxruntime import quantization

    batches = list(calibration_batches)
    inputs = ({_INPUT_NAME: images} for images in batches)

    class CalibrationReader(quantization.CalibrationDataReader):
        def get_next(self) -> dict[str, NDArray[np.uint8]]:
            return next(inputs, {})

    with TemporaryDirectory() as directory:
        float_path, optimised_path = Path(directory, "float.onnx"), Path(directory, "fused.onnx")
        export_onnx(network, float_path, torch.from_numpy(batches[0]))
        quantization.quant_pre_process(float_path, optimised_path, skip_symbolic_shape=True)
        names = [node.name for node in onnx.load(optimised_path).graph.node]
        quantization.quantize_static(
            optimised_path,
            path,
            CalibrationReader(),
            nodes_to_quantize=[n for n in names if n.startswith(_QUANTISED_MODULE_PREFIXES)],
            per_channel=True,
            reduce_range=True,  # 8-bit weights overflow on processors without VNNI
            activation_type=quantization.QuantType.QUInt8,
            weight_type=quantization.QuantType.QInt8,
        )
