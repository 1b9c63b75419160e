"""Round trips through ONNX and TorchScript."""

import io

import torch
from torch.testing import assert_close


def check_onnx_export(model, x, dynamo, path):
    import onnx
    import onnxruntime

    torch.onnx.export(model.eval(), (x,), path, dynamo=dynamo, input_names=["x"], verbose=False)
    nodes = onnx.load(path).graph.node
    assert {node.domain for node in nodes} == {""}
    (out,) = onnxruntime.InferenceSession(path).run(None, {"x": x.numpy()})
    assert_close(torch.from_numpy(out), model(x), rtol=1e-4, atol=1e-4)
    return [node.op_type for node in nodes]


def reload_script_module(module):
    file = io.BytesIO()
    torch.jit.save(module, file)
    return torch.jit.load(io.BytesIO(file.getvalue()))
