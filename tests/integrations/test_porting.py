"""load_paddle, on files that Paddle itself writes."""

import copy
import io
import os
import subprocess
import sys
import tracemalloc
from collections import OrderedDict

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations
from torch.testing import assert_close

from tests.support.checkpoints import (
    assert_load_fails,
    assert_same_function,
    from_paddle,
    get_guide_block,
    make_model_pair,
    paddle,
    paddle_nn,
    paddle_on_cpu,  # noqa: F401
    pickle_to_buffer,
    randomize_state,
    save_to_buffer,
)
from tests.support.processes import ROOT
from tests.support.reference import assert_kernels_called
from torch_paddle_ops import convert, fuse, load_paddle, read_paddle
from torch_paddle_ops import nn as custom_nn

pytestmark = pytest.mark.usefixtures("paddle_on_cpu")


class LinearSubclass(nn.Linear):
    pass


class PReLUSubclass(nn.PReLU):
    pass


IMAGE, SEQUENCE = (2, 4, 5, 5), (2, 5, 4)
BATCH_FIRST = {"batch_first": True}
LAYERS = {
    "square linear": (lambda: paddle_nn.Linear(4, 4), lambda: nn.Linear(4, 4), SEQUENCE),
    "linear's subclass": (lambda: paddle_nn.Linear(4, 4), lambda: LinearSubclass(4, 4), SEQUENCE),
    "linear of one output": (lambda: paddle_nn.Linear(4, 1), lambda: nn.Linear(4, 1), SEQUENCE),
    "bilinear": (lambda: paddle_nn.Bilinear(3, 3, 3), lambda: nn.Bilinear(3, 3, 3), (2, 3), (2, 3)),
    "conv1d": (lambda: paddle_nn.Conv1D(5, 5, 2), lambda: nn.Conv1d(5, 5, 2), SEQUENCE),
    "conv3d": (lambda: paddle_nn.Conv3D(2, 2, 2), lambda: nn.Conv3d(2, 2, 2), (1, 2, 3, 3, 3)),
    "channels-last conv": (
        lambda: paddle_nn.Conv2D(4, 4, 3),
        lambda: nn.Conv2d(4, 4, 3).to(memory_format=torch.channels_last),
        IMAGE,
    ),
    "transposed conv": (
        lambda: paddle_nn.Conv2DTranspose(4, 8, 3, groups=2),
        lambda: nn.ConvTranspose2d(4, 8, 3, groups=2),
        IMAGE,
    ),
    "prelu": (lambda: paddle_nn.PReLU(4), lambda: nn.PReLU(4), IMAGE),
    "prelu's subclass": (lambda: paddle_nn.PReLU(), lambda: PReLUSubclass(), IMAGE),
    "custom prelu": (
        lambda: paddle_nn.PReLU(5, data_format="NHWC", name="act"),
        lambda: custom_nn.PReLU(5, data_format="NHWC", name="act"),
        IMAGE,
    ),
    "norm and prelu": (
        lambda: paddle_nn.Sequential(
            ("norm", paddle_nn.BatchNorm2D(4)), ("activation", paddle_nn.PReLU(4))
        ),
        lambda: custom_nn.NormPReLU(nn.BatchNorm2d(4), nn.PReLU(4)),
        IMAGE,
    ),
    "old batch norm": (lambda: paddle_nn.BatchNorm(4), lambda: nn.BatchNorm2d(4), IMAGE),
    "batch norm without weights": (
        lambda: paddle_nn.BatchNorm2D(4, weight_attr=False, bias_attr=False),
        lambda: nn.BatchNorm2d(4, affine=False),
        IMAGE,
    ),
    "sync batch norm": (lambda: paddle_nn.BatchNorm2D(4), lambda: nn.SyncBatchNorm(4), IMAGE),
    "instance norm": (
        lambda: paddle_nn.InstanceNorm2D(4),
        lambda: nn.InstanceNorm2d(4, affine=True),
        IMAGE,
    ),
    "group norm": (lambda: paddle_nn.GroupNorm(2, 4), lambda: nn.GroupNorm(2, 4), IMAGE),
    "layer norm": (lambda: paddle_nn.LayerNorm([5, 5]), lambda: nn.LayerNorm([5, 5]), IMAGE),
    "rnn": (lambda: paddle_nn.SimpleRNN(4, 4, 2), lambda: nn.RNN(4, 4, 2, **BATCH_FIRST), SEQUENCE),
    "gru": (lambda: paddle_nn.GRU(4, 4, 2), lambda: nn.GRU(4, 4, 2, **BATCH_FIRST), SEQUENCE),
    "bidirectional lstm": (
        lambda: paddle_nn.LSTM(4, 4, 2, direction="bidirect"),
        lambda: nn.LSTM(4, 4, 2, bidirectional=True, **BATCH_FIRST),
        SEQUENCE,
    ),
    "lstm with projection": (
        lambda: paddle_nn.LSTM(4, 4, 2, proj_size=3),
        lambda: nn.LSTM(4, 4, 2, proj_size=3, **BATCH_FIRST),
        SEQUENCE,
    ),
    "lstm cell": (lambda: paddle_nn.LSTMCell(4, 4), lambda: nn.LSTMCell(4, 4), (2, 4)),
    "attention with kdim": (
        lambda: paddle_nn.MultiHeadAttention(4, 2, kdim=3),
        lambda: nn.MultiheadAttention(4, 2, kdim=3, **BATCH_FIRST),
        *(SEQUENCE, (2, 6, 3), (2, 6, 4)),
    ),
    "transformer": (
        lambda: paddle_nn.Transformer(4, 2, 1, 1, 4, normalize_before=True),
        lambda: nn.Transformer(4, 2, 1, 1, 4, norm_first=True, **BATCH_FIRST),
        *(SEQUENCE, SEQUENCE),
    ),
    "weight norm": (
        lambda: paddle_nn.utils.weight_norm(paddle_nn.Conv2D(4, 4, 3)),
        lambda: parametrizations.weight_norm(nn.Conv2d(4, 4, 3)),
        IMAGE,
    ),
    "linear's weight norm": (
        lambda: paddle_nn.utils.weight_norm(paddle_nn.Linear(4, 3), dim=1),
        lambda: parametrizations.weight_norm(nn.Linear(4, 3)),
        SEQUENCE,
    ),
    "weight norm by hook": (
        lambda: paddle_nn.utils.weight_norm(paddle_nn.Linear(4, 4), dim=None),
        lambda: nn.utils.weight_norm(nn.Linear(4, 4), dim=None),
        SEQUENCE,
    ),
    "spectral norm": (
        lambda: paddle_nn.utils.spectral_norm(paddle_nn.Linear(4, 4)),
        lambda: parametrizations.spectral_norm(nn.Linear(4, 4)),
        SEQUENCE,
    ),
    "spectral norm by hook": (
        lambda: paddle_nn.utils.spectral_norm(paddle_nn.Conv2D(4, 4, 3)),
        lambda: nn.utils.spectral_norm(nn.Conv2d(4, 4, 3)),
        IMAGE,
    ),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", LAYERS)
def test_load_paddle_each_layer_matches_paddle_output(name, device):
    make_reference, make_model, *shapes = LAYERS[name]
    reference, model = randomize_state(make_reference()), make_model().to(device)
    assert load_paddle(model, save_to_buffer(reference.state_dict())) is model
    inputs = [torch.randn(shape) for shape in shapes]
    with torch.backends.cudnn.flags(allow_tf32=False):
        assert_same_function(model, reference, *inputs, device=device)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", LAYERS)
def test_load_paddle_each_layer_by_order_matches_paddle_output(name):
    make_reference, make_model, *shapes = LAYERS[name]
    reference, model = randomize_state(make_reference()), make_model()
    state = paddle_nn.Sequential(("paddle_name", reference)).state_dict()
    load_paddle(nn.ModuleDict({"torch_name": model}), save_to_buffer(state), match="order")
    assert_same_function(model, reference, *(torch.randn(shape) for shape in shapes))


def execute_guide_diff(sign):
    """Returns the names that the guide's diff defines for Paddle ("-") or PyTorch ("+")."""
    diff = get_guide_block("-from paddle import nn")
    names = {"__name__": __name__}
    exec("\n".join(line[1:] for line in diff.splitlines() if line[:1] in (sign, " ")), names)
    return names


@pytest.mark.filterwarnings("ignore:When training")
def test_load_paddle_mobilefacenet_matches_paddle_in_inference_and_training(tmp_path, device):
    """In float64, where fifty batch norms do not magnify rounding."""
    port, reference = execute_guide_diff("+"), execute_guide_diff("-")["make_mobilefacenet"]()
    for tensor in reference.state_dict().values():
        if tensor.ndim == 1:
            tensor.set_value(tensor + paddle.uniform(tensor.shape, tensor.dtype, -0.2, 0.2))
    paddle.save(reference.state_dict(), str(tmp_path / "face.pdparams"))
    model = port["load_pretrained"](tmp_path / "face.pdparams").to(device, torch.float64)
    reference.to(dtype="float64")
    x, target = torch.randn(3, 3, 112, 112).double(), torch.randn(3, 128).double()
    paddle_x, paddle_target = paddle.to_tensor(x.numpy()), paddle.to_tensor(target.numpy())
    tolerances = {"rtol": 1e-6, "atol": 1e-6, "check_device": False}

    eager_model = copy.deepcopy(model).eval()
    counts = {}  # of the values behind each statistic
    for name, layer in eager_model.named_modules():
        layer.register_forward_hook(lambda _, x, y, n=name: counts.update({n: y[:, 0].numel()}))
    reference.eval()
    assert_close(eager_model(x.to(device)), from_paddle(reference(paddle_x)), **tolerances)

    reference.train()
    out, expected = model(x.to(device)), reference(paddle_x)
    assert_close(out, from_paddle(expected), **tolerances)
    assert sum(bool(entry.layers) for entry in model.fusion_report) >= 33  # its PReLUs
    (out * target.to(device)).mean().backward()
    (expected * paddle_target).mean().backward()
    torch.optim.SGD(model.parameters(), 0.125).step()
    paddle.optimizer.SGD(0.125, reference.parameters()).step()
    expected_state = load_paddle(
        port["make_mobilefacenet"]().double(), save_to_buffer(reference.state_dict())
    ).state_dict()
    for key, value in model.state_dict().items():
        name, _, kind = key.rpartition(".")
        if kind == "running_var":  # Paddle's moves towards the biased variance
            decayed = 0.9 * eager_model.state_dict()[key]
            value = decayed + (value - decayed) * (1 - 1 / counts[name])
        if kind != "num_batches_tracked":
            assert_close(
                value, expected_state[key], msg=lambda text, k=key: f"{k}: {text}", **tolerances
            )


@pytest.mark.parametrize("protocol", [0, 1, 2, 3, 4])
@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64"])
def test_load_paddle_each_protocol_and_dtype_loads_exactly(dtype, protocol):
    values = torch.randn(3, 3).to(getattr(torch, dtype))
    weight = paddle.to_tensor(values.double().numpy()).astype(dtype)
    for model_dtype in {values.dtype, torch.float64}:
        model = nn.Linear(3, 3, bias=False, dtype=model_dtype)
        load_paddle(model, save_to_buffer({"weight": weight}, protocol=protocol))
        assert torch.equal(model.weight, values.T.to(model_dtype))


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_load_paddle_safetensors_matches_pickle(dtype, tmp_path):
    pytest.importorskip("safetensors")
    reference, model = make_model_pair()
    state = {key: value.astype(dtype) for key, value in reference.state_dict().items()}
    paddle.save(state, str(tmp_path / "model"), safetensors=True)
    expected = load_paddle(copy.deepcopy(model), save_to_buffer(state))
    assert_close(load_paddle(model, tmp_path / "model").state_dict(), expected.state_dict())
    assert_load_fails(model, io.BytesIO((tmp_path / "model").read_bytes()[:-1]), "truncated")


@pytest.mark.parametrize("protocol", [2, 3])
def test_load_paddle_split_arrays_are_joined(protocol, monkeypatch):
    """Paddle's own code splits them, at 4 elements in place of 1 GiB."""
    monkeypatch.setattr(paddle.framework.io_utils, "int", lambda _: 4, raising=False)
    reference, model = randomize_state(paddle_nn.Linear(4, 4)), nn.Linear(4, 4)
    file = save_to_buffer(reference.state_dict(), protocol=protocol)
    assert b"weight@@.3" in file.getvalue()
    assert_same_function(load_paddle(model, file), reference, torch.randn(2, 4))
    assert list(read_paddle(io.BytesIO(file.getvalue()))) == ["weight", "bias"]


def test_load_paddle_equivalent_state_dict_encodings_load():
    reference, model = make_model_pair()
    state = reference.state_dict()
    arrays = OrderedDict((key, value.numpy()) for key, value in state.items())
    forms = [
        save_to_buffer(arrays),
        save_to_buffer({**state, "0.bias": arrays["0.bias"]}),  # the rest become (name, array)
        save_to_buffer({**arrays, "0.weight": state["0.weight"].value().get_tensor()}),
        save_to_buffer({**arrays, "0.weight": np.asfortranarray(arrays["0.weight"])}),
        save_to_buffer({**arrays, "2._weight": arrays["2._weight"].reshape(1, 3, 1, 1)}),
        save_to_buffer({key.replace("._weight", ".weight"): value for key, value in state.items()}),
        pickle_to_buffer({**arrays, "0.weight": np.asfortranarray(arrays["0.weight"])}, 5),
        io.BytesIO(
            save_to_buffer(state, protocol=2).getvalue().replace(b"numpy._core", b"numpy.core")
        ),
    ]
    for file in forms:
        assert_same_function(load_paddle(copy.deepcopy(model), file), reference, torch.randn(2, 3))


@pytest.mark.parametrize("protocol", [2, 4])
def test_load_paddle_direct_parameters_and_buffers_keep_layout(protocol):
    tensors = {
        "table": torch.randn(3, 3),
        "scalar": torch.tensor(2.5),
        "empty": torch.zeros(0, 2),
        "mask": torch.tensor([True, False]),
        "indices": torch.tensor([2**40, -1]),
        "phases": torch.randn(2, dtype=torch.complex64),
    }
    model = nn.Module()
    model.table = nn.Parameter(torch.zeros(3, 3))
    for name in tensors.keys() - {"table"}:
        model.register_buffer(name, torch.zeros_like(tensors[name]))
    model.register_buffer("cache", torch.ones(2), persistent=False)
    state = {name: paddle.to_tensor(tensor.numpy()) for name, tensor in tensors.items()}
    state["scalar"] = state["scalar"].reshape([1])
    assert_close(
        dict(load_paddle(model, save_to_buffer(state, protocol=protocol)).state_dict()), tensors
    )
    model.indices = model.indices.int()
    assert_load_fails(model, save_to_buffer(state), "'indices' has values too large .* torch.int32")
    state["indices"] = np.array([1, 2**31], "u4")
    assert_load_fails(model, save_to_buffer(state), "'indices' has values too large .* torch.int32")


def test_load_paddle_tied_weights_stay_tied():
    shared, paddle_shared = nn.Linear(3, 3), paddle_nn.Linear(3, 3)
    model, reference = (
        nn.Sequential(shared, shared),
        paddle_nn.Sequential(paddle_shared, paddle_shared),
    )
    assert_same_function(
        load_paddle(model, save_to_buffer(reference.state_dict())), reference, torch.randn(2, 3)
    )
    untied = paddle_nn.Sequential(paddle_nn.Linear(3, 3), paddle_nn.Linear(3, 3))
    assert_load_fails(
        model, save_to_buffer(untied.state_dict()), "'0.weight' and '1.weight' are one tensor"
    )

    model = nn.Sequential(nn.Embedding(3, 3), nn.Linear(3, 3, bias=False))
    model[1].weight = model[0].weight
    reference = paddle_nn.Sequential(paddle_nn.Embedding(3, 3))
    load_paddle(model, save_to_buffer(reference.state_dict()))
    assert model[1].weight is model[0].weight
    assert torch.equal(model[0].weight, from_paddle(reference[0].weight))


def make_masked_embedding(*arguments):
    """Runs the class that the porting guide recommends."""
    namespace = {"__name__": __name__}
    exec(get_guide_block("class MaskedEmbedding"), namespace)
    return namespace["MaskedEmbedding"](*arguments)


@pytest.mark.parametrize("padding_idx", [0, 2, -1])
def test_load_paddle_embedding_with_tied_head_requires_mask(padding_idx, device):
    ids = torch.arange(5)
    reference = paddle_nn.Sequential(paddle_nn.Embedding(5, 3, padding_idx))

    def run_reference():
        hidden = (reference(paddle.to_tensor(ids.numpy())) + 1).tanh()
        logits = paddle.matmul(hidden, reference[0].weight, transpose_y=True)
        logits.sin().sum().backward()
        return from_paddle(logits)

    def make_model(embedding):
        model = nn.Sequential(embedding, nn.Linear(3, 5, bias=False))
        model[1].weight = embedding.weight
        return model.to(device)

    model = make_model(nn.Embedding(5, 3, padding_idx))
    load_paddle(model, save_to_buffer(reference.state_dict()))
    assert_same_function(model[0], reference, ids, device=device)
    run_reference()
    paddle.optimizer.SGD(0.5, reference.parameters()).step()
    reference.clear_gradients()
    message = f"'0' has padding_idx={padding_idx % 5}, .*padding_idx=None.*masked_fill"
    assert_load_fails(model, save_to_buffer(reference.state_dict()), message)
    assert_load_fails(model, save_to_buffer({"1.weight": reference[0].weight.T}), message)

    model = make_model(make_masked_embedding(5, 3, padding_idx))
    load_paddle(model, save_to_buffer(reference.state_dict()))
    logits = model[1]((model[0](ids.to(device)) + 1).tanh())
    logits.sin().sum().backward()
    assert_close(logits.cpu(), run_reference())
    assert_close(model[0].weight.grad.cpu(), from_paddle(reference[0].weight.grad))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("module", [nn.utils, parametrizations], ids=["hook", "parametrization"])
@pytest.mark.parametrize(
    ("norm", "factor"), [("weight_norm", "weight_g"), ("spectral_norm", "weight_orig")]
)
def test_load_paddle_normalized_embedding_requires_zero_padding_row(module, norm, factor):
    reference = randomize_state(getattr(paddle_nn.utils, norm)(paddle_nn.Embedding(5, 3, 1)))
    model = getattr(module, norm)(nn.Embedding(5, 3, 1))
    assert_load_fails(model, save_to_buffer(reference.state_dict()), "the model has padding_idx=1")
    with paddle.no_grad():
        getattr(reference, factor)[1] = 0
    load_paddle(model, save_to_buffer(reference.state_dict()))
    assert_same_function(model, reference, torch.arange(5))


def test_load_paddle_embedding_bag_ignores_padding_row():
    reference, ids = randomize_state(paddle_nn.Embedding(5, 3, 1)), torch.tensor([[0, 1, 2]])
    model = nn.EmbeddingBag(5, 3, mode="sum", padding_idx=1)
    load_paddle(model, save_to_buffer(reference.state_dict()))
    assert_close(model(ids), from_paddle(reference(paddle.to_tensor(ids.numpy())).sum(1)))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("module", [nn.utils, parametrizations], ids=["hook", "parametrization"])
@pytest.mark.parametrize("scale", [0, 1e-14])
def test_load_paddle_weight_norm_of_pruned_channel_raises(module, scale):
    reference = randomize_state(paddle_nn.utils.weight_norm(paddle_nn.Linear(4, 3), dim=1))
    model, x = module.weight_norm(nn.Linear(4, 3)), torch.randn(2, 4)
    with paddle.no_grad():
        reference.weight_v[1] = 0  # a pruned input leaves each output's norm positive
    assert_same_function(load_paddle(model, save_to_buffer(reference.state_dict())), reference, x)
    with paddle.no_grad():
        reference.weight_v[:, 1] *= scale
    assert_load_fails(
        model, save_to_buffer(reference.state_dict()), "weight_v has a norm below 1e-12"
    )
    expected = from_paddle(reference(paddle.to_tensor(x.numpy())))
    paddle_nn.utils.remove_weight_norm(reference)
    assert_close(load_paddle(nn.Linear(4, 3), save_to_buffer(reference.state_dict()))(x), expected)


@pytest.mark.parametrize(
    "prepare", [convert, fuse, nn.DataParallel, lambda model: torch.compile(model, backend="eager")]
)
def test_load_paddle_wrapped_model_after_forward_uses_new_weights(prepare, device):
    reference, eager_model = make_model_pair()
    model, x = prepare(eager_model.to(device)), torch.randn(4, 3)
    model(x.to(device))
    model.eval()(x.to(device))
    parameters = list(model.parameters())
    load_paddle(model, save_to_buffer(reference.state_dict()))
    with assert_kernels_called() as recorder:
        assert_same_function(eager_model, reference, x, device=device)
    assert_same_function(model, reference, x, device=device)
    assert prepare is not convert or any("paddle_ops::" in name for name in recorder.names)
    assert all(a is b for a, b in zip(parameters, model.parameters(), strict=True))
    assert eager_model[1].num_batches_tracked == 0


def test_load_paddle_inference_mode_or_materialized_meta_model_loads():
    with torch.inference_mode():
        reference, model = make_model_pair()
    load_paddle(model, save_to_buffer(reference.state_dict()))
    with torch.device("meta"):
        meta_model = make_model_pair()[1]
        assert_load_fails(
            meta_model,
            save_to_buffer(reference.state_dict()),
            "'0.weight' is on the meta .*to_empty",
        )
        load_paddle(meta_model.to_empty(device="cpu"), save_to_buffer(reference.state_dict()))
    assert_close(meta_model.state_dict(), model.state_dict())
    assert torch.equal(meta_model[3].weight.T, from_paddle(reference[3].weight))


def test_load_paddle_before_pending_backward_invalidates_graph():
    reference, model = make_model_pair()
    out = model[0](torch.randn(2, 3, requires_grad=True))
    load_paddle(model, save_to_buffer(reference.state_dict()))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


@pytest.mark.parametrize(
    ("change", "pattern"),
    [
        ({"1._mean": None}, "missing key '1._mean'"),
        ({"2._weight": None}, "missing key '2._weight'"),
        ({"4.weight": np.ones(2, "f")}, "unexpected key '4.weight'"),
        ({"2.weight": np.ones(3, "f")}, "unexpected key '2.weight'"),
        ({"3.weight": np.ones((2, 3), "f")}, r"'3.weight' has shape \[2, 3\].* needs \[3, 2\]"),
        ({"3.bias": np.ones(1, "f")}, r"size mismatch: '3.bias' has shape \[1\].* needs \[2\]"),
        ({"3.weight": np.ones((1, 3, 2), "f")}, r"size mismatch: '3.weight'"),
        ({"3.bias": np.full(2, 2**40, "u8")}, "'3.bias' is torch.uint64, but"),
        ({"3.bias": np.ones(2, "int8")}, "'3.bias' is torch.int8, but .* torch.float32"),
        ({"3.bias": np.full(2, 1e300)}, "'3.bias' has values too large"),
        ({"3.bias": np.ones(2, ">f4")}, "'3.bias' as big-endian 'f4'"),
        ({"3.bias": np.array([1, None])}, "'3.bias' as 'O8'"),
        ({"3.bias": 3}, "missing key '3.bias'"),
        ({7: np.ones(2)}, "unexpected key 7"),
        ({str(k): np.ones(1) for k in range(1000)}, "unexpected key '7'\n  and 992 more"),
    ],
)
def test_load_paddle_mismatched_state_raises(change, pattern):
    reference, model = make_model_pair()
    state = {
        key: value for key, value in (reference.state_dict() | change).items() if value is not None
    }
    assert_load_fails(model, save_to_buffer(state), pattern)


def expand_bias(layer):
    layer.bias.data = torch.zeros(1).expand(4)
    return layer


def sparsify_weight(layer):
    layer.weight = nn.Parameter(layer.weight.detach().to_sparse())
    return layer


class WithExtraState(nn.Linear):
    def get_extra_state(self):
        return 1


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("change", "pattern"),
    [
        (parametrizations.orthogonal, "'0.weight' has a parametrization"),
        (parametrizations.weight_norm, "'0.weight_g' is the weight norm of a square"),
        (torch.jit.script, "'0' is a graph"),
        (lambda layer: torch.export.export(layer, (torch.ones(4),)).module(), "'0' is a graph"),
        (lambda _: torch.ao.nn.quantized.Linear(4, 4), "'0.scale' is not a parameter or buffer"),
        (lambda _: WithExtraState(4, 4), "'0._extra_state' is not a parameter or buffer"),
        (lambda _: nn.LazyLinear(4), "'0.weight' has no shape yet"),
        (expand_bias, "'0.bias' is expanded"),
        (sparsify_weight, "'0.weight' is not a dense torch.Tensor"),
    ],
)
def test_load_paddle_unsupported_layer_raises(change, pattern):
    model = nn.Sequential(change(nn.Linear(4, 4)))
    with pytest.raises(ValueError, match=pattern):
        load_paddle(
            model, save_to_buffer(paddle_nn.Sequential(paddle_nn.Linear(4, 4)).state_dict())
        )


def test_load_paddle_other_file_contents_raise(tmp_path):
    reference, model = make_model_pair()
    schedule = paddle.optimizer.lr.StepDecay(0.1, 2)
    optimizer = paddle.optimizer.Adam(schedule, parameters=reference.parameters())
    reference(paddle.randn([2, 3])).sum().backward()
    optimizer.step()
    assert_load_fails(model, save_to_buffer(optimizer.state_dict()), "holds an optimizer's state")
    assert_load_fails(
        model, save_to_buffer({"fc_weights_velocity_0": paddle.ones([2])}), "an optimizer's"
    )
    assert_load_fails(model, save_to_buffer(paddle.ones([2])), "holds one array")
    assert_load_fails(model, save_to_buffer(reference.parameters()), "holds a list")
    assert_load_fails(model, save_to_buffer(paddle.ones([2]), use_binary_format=True), "pdiparams")
    torch.save(model.state_dict(), tmp_path / "model.pt")
    assert_load_fails(model, tmp_path / "model.pt", "model.pt starts with b'PK")
    assert_load_fails(model, io.BytesIO(), "is empty")
    with pytest.raises(FileNotFoundError, match=r"absent\.pdparams"):
        load_paddle(model, tmp_path / "absent.pdparams")
    with pytest.raises(TypeError, match="path is a list"):
        load_paddle(model, [])
    with pytest.raises(TypeError, match="strict is a str"):
        load_paddle(model, {}, strict="no")
    with pytest.raises(ValueError, match="match is 'shape'; expected 'name' or 'order'"):
        load_paddle(model, {}, match="shape")
    with pytest.raises(TypeError, match="model is a str"):
        load_paddle("model.pdparams", model)


@pytest.mark.parametrize("protocol", [0, 2, 4])
def test_load_paddle_truncated_file_raises(protocol):
    reference, model = make_model_pair()
    data = save_to_buffer(reference.state_dict(), protocol=protocol).getvalue()
    for length in range(1, len(data)):
        assert_load_fails(model, io.BytesIO(data[:length]), "is a truncated file")


@pytest.mark.parametrize("function", [os.mkdir, eval, exec, np.load])
@pytest.mark.parametrize("protocol", [0, 2, 4])
def test_load_paddle_pickled_call_is_not_executed(function, protocol, tmp_path):
    marker_path = str(tmp_path / "mark")

    class Call:
        def __reduce__(self):
            return function, (
                marker_path if function is os.mkdir else f"open({marker_path!r}, 'w')",
            )

    file = pickle_to_buffer({"weight": Call()}, protocol)
    assert_load_fails(nn.PReLU(), file, rf"names \w+\.{function.__name__};")
    assert not os.path.exists(marker_path)


@pytest.mark.parametrize(
    ("protocol", "is_nested", "match"),
    [(0, False, "name"), (2, False, "name"), (4, False, "name"), (4, True, "order")],
)
def test_load_paddle_many_arrays_are_in_memory_once(protocol, is_nested, match, tmp_path):
    state = {f"{k}.weight": paddle.randn([256, 256]) for k in range(32)}
    file = save_to_buffer({"model": state} if is_nested else state, protocol=protocol)
    (tmp_path / "model").write_bytes(file.getvalue())
    model = nn.Sequential(*(nn.Linear(256, 256, bias=False) for _ in state))
    tracemalloc.start()
    load_paddle(model, tmp_path / "model", match=match)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert 1 < peak / (32 * 256 * 256 * 4) < 1.25


def test_load_paddle_without_paddle_and_numpy_loads(tmp_path):
    paddle.save(paddle_nn.PReLU(2, -0.5).state_dict(), str(tmp_path / "model"))
    script = f"""
import sys
sys.modules["numpy"] = sys.modules["paddle"] = None
import torch, torch_paddle_ops
print(torch_paddle_ops.load_paddle(torch.nn.PReLU(2), {str(tmp_path / "model")!r}).weight.tolist())
"""
    assert subprocess.check_output([sys.executable, "-c", script], cwd=ROOT) == b"[-0.5, -0.5]\n"
