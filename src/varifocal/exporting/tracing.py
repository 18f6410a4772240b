"""A network's `detect` as an ONNX graph."""

import io
import tempfile
import warnings
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from varifocal.console import errors_only
from varifocal.inference.onnx_runner import optional, session_options
from varifocal.inference.preprocessing import SIZE_MULTIPLE, Size
from varifocal.models.contract import DetectionModel

OPSET = 20
INPUT = "padded"
OUTPUTS = ["raw_boxes", "raw_scores", "raw_labels"]
_NAMES: dict[str, Any] = {"input_names": [INPUT], "output_names": OUTPUTS, "opset_version": OPSET}


class _Detect(nn.Module):
    def __init__(self, network: DetectionModel, top_k: int) -> None:
        super().__init__()
        self.network = network
        self.top_k = top_k

    def forward(self, padded: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        found = self.network.detect(padded, 0.0, self.top_k)  # the lowest score is applied later in the graph
        return found.boxes, found.scores, found.labels


def trace(network: DetectionModel, top_k: int, size: Size | None) -> Any:
    """For one image of `size`, or else for any batch."""
    module = _Detect(network, top_k).eval()
    try:
        with warnings.catch_warnings(action="ignore"), errors_only(), torch.no_grad():
            if size is None:
                model = _for_any_size(module)
            else:
                model = _for_one_size(module, size)
    except RuntimeError as error:
        cause = str(error.__cause__ or error).strip().splitlines()[0][:300]
        raise ValueError(f"PyTorch cannot export this network: {cause}") from error
    for part in model.graph, *model.graph.node, *model.graph.value_info:
        del part.metadata_props[:]  # stack traces, with this machine's paths
        part.ClearField("doc_string")
    return model


def _for_any_size(module: nn.Module) -> Any:
    example = torch.zeros(2, 3, 12 * SIZE_MULTIPLE, 20 * SIZE_MULTIPLE)
    free = torch.export.Dim.DYNAMIC
    onnx_ops = getattr(optional("onnxscript"), f"opset{OPSET}")
    # The exporter's own translation takes the divisor for a constant, and ours depend on the image's size.
    translations: Any = {torch.ops.aten.remainder.Scalar: lambda self, other: onnx_ops.Mod(self, other)}
    program: Any = torch.onnx.export(
        module,
        (example,),
        dynamic_shapes=({0: free, 2: free, 3: free},),
        custom_translation_table=translations,
        verbose=False,
        **_NAMES,
    )
    return program.model_proto


def _for_one_size(module: nn.Module, size: Size) -> Any:
    width, height = (side + -side % SIZE_MULTIPLE for side in size)
    example = (torch.zeros(1, 3, height, width),)
    program = torch.export.export(module, example)
    try:
        model = _translate_quickly(program, example)
    except RuntimeError:  # an operator that only the newer translator knows
        translated: Any = torch.onnx.export(program, verbose=False, **_NAMES)
        model = translated.model_proto
    model = _with_constants_folded(model)
    for node in model.graph.node:
        for attribute in node.attribute:
            if node.op_type == "TopK" and attribute.name == "sorted":
                attribute.i = 1  # TensorRT has no other kind
    return model


def _translate_quickly(program: torch.export.ExportedProgram, example: tuple[Tensor]) -> Any:
    """PyTorch's older translator takes a seventh of the time, and is safe on a program of fixed shapes."""
    module: Any = program.module(check_guards=False)
    module.train = lambda mode=True: module  # the translator sets the mode, which an exported program refuses
    # It also turns on a log, which prints the whole graph if it meets an operator that it does not know.
    module.register_forward_pre_hook(lambda *_: torch._C._jit_set_onnx_log_enabled(False))
    file = io.BytesIO()
    torch.onnx.export(module, example, file, dynamo=False, **_NAMES)  # type: ignore[arg-type]
    return optional("onnx").load_from_string(file.getvalue())


def _with_constants_folded(model: Any) -> Any:
    """Grids and shapes become plain tensors, which leaves fewer kinds of operator for a runtime to know."""
    runtime = optional("onnxruntime")
    options = session_options()
    options.graph_optimization_level = runtime.GraphOptimizationLevel.ORT_ENABLE_BASIC  # standard operators only
    with tempfile.TemporaryDirectory() as folder:
        options.optimized_model_filepath = str(Path(folder, "folded.onnx"))
        runtime.InferenceSession(model.SerializeToString(), options, providers=["CPUExecutionProvider"])
        folded = optional("onnx").load(options.optimized_model_filepath)
    del folded.opset_import[:]  # it lists all its own domains
    folded.opset_import.extend(model.opset_import)
    return folded
