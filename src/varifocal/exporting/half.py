"""Float16 for the convolutions. Pixels, boxes and scores stay float32."""

import copy
from typing import Any

import numpy as np

from varifocal.exporting.layers import constants_of, convolutions, names_read, with_joints, with_nodes
from varifocal.inference.onnx_runner import optional

SUFFIX = "/half"


def in_half_precision(model: Any) -> Any:
    onnx = optional("onnx")
    graph = model.graph
    halved = {node.output[0] for node in with_joints(graph, convolutions(graph))}
    read_in_full = names_read(node for node in graph.node if node.output[0] not in halved)
    constants = constants_of(graph)

    nodes = []
    half_constants = {}
    has_twin = set(halved)  # the tensors that exist in float16 too
    for original in graph.node:
        output = original.output[0]
        if output not in halved:
            nodes.append(original)
            continue
        node = copy.deepcopy(original)
        count = 1 if node.op_type == "Resize" else len(node.input)  # its scales are float32 in any case
        for index, name in enumerate(original.input[:count]):
            if not name:
                continue
            node.input[index] = name + SUFFIX
            if name in constants:
                half_constants[name + SUFFIX] = constants[name].astype(np.float16)
            elif name not in has_twin:
                has_twin.add(name)
                nodes.append(onnx.helper.make_node("Cast", [name], [name + SUFFIX], to=onnx.TensorProto.FLOAT16))
        node.output[0] = output + SUFFIX
        nodes.append(node)
        if output in read_in_full:
            nodes.append(onnx.helper.make_node("Cast", [output + SUFFIX], [output], to=onnx.TensorProto.FLOAT))
    return with_nodes(model, nodes, half_constants)
