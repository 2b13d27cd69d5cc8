"""Builds small ONNX models and runs them through popart's sessions, and through ONNX Runtime."""

import numpy as np
import onnx
from onnx import helper, numpy_helper

import popart

LATEST = onnx.defs.onnx_opset_version()


def declare(name, array):
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)


def model_of(nodes, inputs, outputs=("y",), opset=11, initializers=None, functions=()):
    """`inputs` and `initializers` map names to arrays."""
    graph = helper.make_graph(
        nodes,
        "test",
        [declare(name, array) for name, array in inputs.items()],
        [onnx.ValueInfoProto(name=name) for name in outputs],
        [numpy_helper.from_array(np.asarray(array), name) for name, array in (initializers or {}).items()],
    )
    domains = sorted({node.domain for node in nodes} - {""})
    imports = [helper.make_opsetid("", opset), *(helper.make_opsetid(domain, 1) for domain in domains)]
    return helper.make_model(graph, opset_imports=imports, ir_version=10, functions=functions)


def session_of(model, anchors, loss=None, optimizer=None, **keywords):
    """A session that is ready to run. `model` is a proto, its bytes or a path."""
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else model
    flow = popart.DataFlow(1, {name: popart.AnchorReturnType("All") for name in anchors})
    device = popart.DeviceManager().createCpuDevice()
    if loss:
        session = popart.TrainingSession(source, flow, loss, optimizer or popart.ConstSGD(0.1), device, **keywords)
    else:
        session = popart.InferenceSession(source, flow, device, **keywords)
    session.prepareDevice()
    session.weightsFromHost()
    return session


def step(session, inputs):
    anchors = session.initAnchorArrays()
    session.run(popart.PyStepIO(inputs, anchors))
    return anchors


def infer(model, inputs):
    names = [value.name for value in model.graph.output]
    anchors = step(session_of(model, names), inputs)
    return [anchors[name] for name in names]


def onnxruntime_results(model, inputs):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else model
    return onnxruntime.InferenceSession(source, options).run(None, inputs)
