"""Finding the part of a graph that may run in lower precision, watching it, and putting a changed graph together."""

import copy
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from numpy import ndarray

from varifocal.inference.onnx_runner import OnnxRunner, optional

# These only move or merge features. Anything else may be arithmetic on boxes or indices, or a sum that overflows.
_JOINING = {"Add", "Clip", "Concat", "MaxPool", "Relu", "Resize"}
_ONE_OPERAND = {"Clip", "Conv", "Resize"}  # their other inputs are weights or settings


def convolutions(graph: Any) -> list[Any]:
    """In order. Those that compute their weights are left out."""
    constants = {each.name for each in graph.initializer if len(each.dims) in (1, 4)}
    return [node for node in graph.node if node.op_type == "Conv" and constants.issuperset(node.input[1:])]


def inner_convolutions(graph: Any) -> list[Any]:
    """Those that lead to another. The last ones give boxes and scores, which need all their precision."""
    upstream: set[str] = set()
    for node in reversed(graph.node):
        if node.op_type == "Conv" or (node.op_type != "Shape" and upstream.intersection(node.output)):
            upstream.update(node.input)
    return [node for node in convolutions(graph) if node.output[0] in upstream]


def with_joints(graph: Any, layers: list[Any]) -> list[Any]:
    """`layers`, and the operators that lead from some of them straight to others, in order."""
    features = {node.output[0] for node in layers}
    for node in graph.node:
        if node.op_type in _JOINING and all(name in features for name in operands(node)):
            features.add(node.output[0])

    needed = {name for node in layers for name in (node.input[0], node.output[0])}
    chosen = []
    for node in reversed(graph.node):
        if node.output[0] in features and node.output[0] in needed:
            chosen.append(node)
            needed.update(operands(node))
    return chosen[::-1]


def operands(node: Any) -> list[str]:
    if node.op_type in _ONE_OPERAND:
        return node.input[:1]
    return list(node.input)


def readers_of(graph: Any) -> dict[str, list[Any]]:
    """The nodes that read each tensor's values, and not only its shape."""
    readers = defaultdict(list)
    for node in graph.node:
        if node.op_type != "Shape":
            for name in node.input:
                readers[name].append(node)
    return readers


def constants_of(graph: Any) -> dict[str, ndarray]:
    return {each.name: optional("onnx").numpy_helper.to_array(each) for each in graph.initializer}


def names_read(nodes: Any) -> set[str]:
    """Also by the bodies of loops."""
    names: set[str] = set()
    for node in nodes:
        names.update(node.input)
        for attribute in node.attribute:
            names |= names_read(attribute.g.node)
    return names


def with_nodes(model: Any, nodes: list[Any], constants: dict[str, ndarray]) -> Any:
    """A model like `model`, of other `nodes`. `constants` add to its own or replace them, and unread ones go."""
    onnx = optional("onnx")
    initializers = {each.name: each for each in model.graph.initializer}
    initializers |= {name: onnx.numpy_helper.from_array(values, name) for name, values in constants.items()}
    read = names_read(nodes)
    kept = [each for name, each in initializers.items() if name in read]
    graph = onnx.helper.make_graph(nodes, model.graph.name, model.graph.input, model.graph.output, kept)
    return onnx.helper.make_model(
        graph, ir_version=model.ir_version, opset_imports=model.opset_import, producer_name="varifocal"
    )


def watch(model: Any, names: list[str], images: list[ndarray]) -> Iterator[list[ndarray]]:
    """The tensors `names`, for each image in turn."""
    model = copy.deepcopy(model)
    for name in names:
        model.graph.output.add().name = name
    session = OnnxRunner(model.SerializeToString()).session
    for image in images:
        yield session.run(names, {"images": image})
