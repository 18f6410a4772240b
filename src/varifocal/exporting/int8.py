"""Int8 convolutions, as QuantizeLinear and DequantizeLinear pairs that a runtime fuses with the layers between them."""

from typing import Any, NamedTuple

import numpy as np
from numpy import ndarray

from varifocal.exporting.layers import constants_of, operands, readers_of, with_joints, with_nodes
from varifocal.inference.onnx_runner import optional

ACTIVATIONS = {"Clip", "Relu"}  # a runtime fuses these with the layer before
SUFFIX = "/int8"
DEPTHWISE_LEVELS = 127
DENSE_LEVELS = 63  # an x86 CPU without VNNI adds pairs of products in 16 bits, which weights of 8 bits would overflow
MAX_BIAS = 2**30
RANGE_SHARES = np.geomspace(1, 0.2, 12).tolist()  # of the range of the values seen


class Encoding(NamedTuple):
    """How one feature map is held in 8 bits."""

    scale: float
    zero_point: int
    channel_means: ndarray

    @classmethod
    def fit(cls, values: ndarray, channel_means: ndarray) -> Encoding:
        """With the range that gives the least squared error on a sample of `values`: clipping against rounding."""
        extremes = np.array([values.min(initial=0), values.max(initial=0)])
        rounded_share = np.count_nonzero(values) / len(values)  # zero is exact

        def error(share: float) -> float:
            low, high = share * extremes
            clipping = np.square(values - values.clip(low, high)).mean()
            return clipping + rounded_share * ((high - low) / 255) ** 2 / 12

        low, high = (min(RANGE_SHARES, key=error) * extremes).tolist()
        scale = (high - low) / 255 or 1.0
        return cls(scale, round(-low / scale), channel_means)


def quantized_tensors(graph: Any, layers: list[Any]) -> list[str]:
    """The features that are held in 8 bits if `layers` run in int8."""
    readers = readers_of(graph)
    names = []
    for node in with_joints(graph, layers):
        if node.op_type in ACTIVATIONS:
            continue
        names += operands(node)
        output = node.output[0]
        if len(readers[output]) == 1 and readers[output][0].op_type in ACTIVATIONS:
            output = readers[output][0].output[0]
        names.append(output)
    return list(dict.fromkeys(names))


def in_int8(model: Any, layers: list[Any], encodings: dict[str, Encoding]) -> Any:
    """A copy of `model` in which the convolutions `layers` run in int8."""
    features = set(quantized_tensors(model.graph, layers))
    chosen = {layer.output[0] for layer in layers}
    constants = constants_of(model.graph)
    builder = _Builder()
    for original in model.graph.node:
        node = type(original)()
        node.CopyFrom(original)
        if node.output[0] in chosen:
            builder.quantize_weights(node, constants, encodings[node.input[0]])
        for index, name in enumerate(node.input):
            if name in features:
                node.input[index] = name + SUFFIX
        builder.nodes.append(node)
        for name in features.intersection(node.output):
            builder.quantize_feature(name, encodings[name])
    return with_nodes(model, builder.nodes, builder.constants)


class _Builder:
    def __init__(self) -> None:
        self.nodes: list[Any] = []
        self.constants: dict[str, ndarray] = {}

    def quantize_feature(self, name: str, encoding: Encoding) -> None:
        settings: dict[str, ndarray] = {
            f"{name}/scale": np.array(encoding.scale, np.float32),
            f"{name}/zero_point": np.array(encoding.zero_point, np.uint8),
        }
        self.constants |= settings
        make_node = optional("onnx").helper.make_node
        self.nodes.append(make_node("QuantizeLinear", [name, *settings], [f"{name}/whole"]))
        self.nodes.append(make_node("DequantizeLinear", [f"{name}/whole", *settings], [name + SUFFIX]))

    def quantize_weights(self, layer: Any, constants: dict[str, ndarray], features: Encoding) -> None:
        """Each output channel has its own scale."""
        weight = constants[layer.input[1]]
        bias = np.zeros(len(weight), np.float32)
        if len(layer.input) > 2:
            bias = constants[layer.input[2]]
        levels = DEPTHWISE_LEVELS if weight.shape[1] == 1 else DENSE_LEVELS
        scales = abs(weight).max((1, 2, 3)) / levels
        scales = np.maximum(scales, abs(bias) / (features.scale * MAX_BIAS)).clip(min=1e-12)
        whole_weight = np.rint(weight / scales[:, None, None, None]).astype(np.int8)
        bias = bias - _mean_shift(whole_weight * scales[:, None, None, None] - weight, features.channel_means)
        whole_bias = np.rint(bias / (scales * features.scale)).astype(np.int32)
        layer.input[1:] = [
            self._dequantized(f"{layer.output[0]}/weight", whole_weight, scales),
            self._dequantized(f"{layer.output[0]}/bias", whole_bias, scales * features.scale),
        ]

    def _dequantized(self, name: str, whole: ndarray, scales: ndarray) -> str:
        inputs = {
            f"{name}/whole": whole,
            f"{name}/scale": scales.astype(np.float32),
            f"{name}/zero_point": np.zeros(len(whole), whole.dtype),
        }
        self.constants |= inputs
        self.nodes.append(optional("onnx").helper.make_node("DequantizeLinear", list(inputs), [name], axis=0))
        return name


def _mean_shift(weight_errors: ndarray, channel_means: ndarray) -> ndarray:
    """What rounding the weights adds to each output channel, on average (Nagel et al., 2019)."""
    errors = weight_errors.sum((2, 3))
    group_means = channel_means.reshape(-1, errors.shape[1])
    return (errors * group_means.repeat(len(errors) // len(group_means), 0)).sum(1)
