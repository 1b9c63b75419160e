"""A replayed model against its eager copy: on a GPU, and on the CPU with emulated graphs."""

import copy
import gc
import random
import weakref
from contextlib import nullcontext
from unittest import mock

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from tests.support.replay import Network, make_input, make_models, run_step, warm_up
from torch_paddle_ops import fuse, revert
from torch_paddle_ops.fusion.replay import policy

pytestmark = pytest.mark.usefixtures("exact_convolutions")


def get_gradients(model):
    return [None if p.grad is None else p.grad.clone() for p in model.parameters()]


def run_training_step(model, x):
    model.zero_grad()
    return run_step(model, x), get_gradients(model)


def accumulate_gradients(model, x):
    model.zero_grad(set_to_none=False)
    return [run_step(model, x * scale) for scale in (1, 2, 3)], get_gradients(model)


def keep_outputs_and_gradients(model, x):
    kept = []
    for scale in 1, 2:
        model.zero_grad()
        kept += [run_step(model, x * scale), [p.grad for p in model.parameters()]]
    return kept


def run_several_forwards(model, x):
    outputs = [model(x * scale) for scale in (1, 2, 3)]
    (outputs[0] * outputs[1].sin() + outputs[2]).sum().backward()
    return outputs, get_gradients(model)


def skip_backward(model, x):
    return model(x).detach()


def retain_graph(model, x):
    out = model(x)
    out.sin().sum().backward(retain_graph=True)
    other = run_step(model, x + 1)
    out.cos().sum().backward()
    return other, get_gradients(model)


def apply_gradient_penalty(model, x):
    out = model(x)
    (gradient,) = torch.autograd.grad(out.sin().sum(), x, create_graph=True)
    other = run_step(model, x + 1)
    (out.mean() + gradient.square().sum()).backward()
    return gradient, other, get_gradients(model)


def take_third_derivative(model, x):
    value = model(x).sin().sum()
    for _ in range(3):
        value = torch.autograd.grad(value, x, create_graph=True)[0].sin().sum()
    return value


def take_batched_gradients(model, x):
    out = model(x)
    return torch.autograd.grad(out, x, torch.randn(2, *out.shape).to(out), is_grads_batched=True)


def take_batched_gradients_with_history(model, x):
    out = model(x)
    options = {"is_grads_batched": True, "create_graph": True}
    (gradients,) = torch.autograd.grad(out, x, torch.randn(2, *out.shape).to(out), **options)
    return gradients, torch.autograd.grad(gradients.square().sum(), x)


def apply_penalty_with_gradient_hooks(model, x):
    model.zero_grad()
    hooks = [p.register_hook(lambda grad: grad.clamp(-1, 1)) for p in model.linear.parameters()]
    torch.autograd.grad(model(x).sum(), x, create_graph=True)[0].square().sum().backward()
    for hook in hooks:
        hook.remove()
    return get_gradients(model)


def backward_to_subsets_with_a_step_between(model, x):
    loss = model(x).sin().sum()
    loss.backward(inputs=[model.conv.weight], retain_graph=True)
    torch.optim.SGD([model.conv.weight], 1e-4).step()
    loss.backward(inputs=[model.linear.weight])
    return get_gradients(model)


def assign_data_after_forward(model, x):
    out = model(x)
    model.linear.weight.data = model.linear.weight.data * -1
    out.sin().sum().backward()
    return get_gradients(model)


def mutate_input_after_forward(model, x):
    out = model(argument := x * 2)
    argument.mul_(3)
    (gradient,) = torch.autograd.grad(out.sin().sum(), x, create_graph=True)
    return gradient, torch.autograd.grad(gradient.square().sum(), x)


def mutate_output(model, x):
    model(x).relu_().sum().backward()
    return get_gradients(model)


def step_optimizer(model, x):
    result = run_training_step(model, x)
    torch.optim.SGD(model.parameters(), 1e-4).step()
    return result


def replace_parameter(model, x):
    model.conv.weight = nn.Parameter(model.conv.weight.detach() * 0.9)
    return run_training_step(model, x)


def move_parameter_data(model, x):
    out = model(x)
    for parameter in model.parameters():  # as FSDP does between forward and backward
        values, storage = parameter.detach().clone(), parameter.untyped_storage()
        storage.resize_(0)
        values = values, torch.full_like(values, torch.nan)  # which may take the freed block
        storage.resize_(values[0].nbytes)
        parameter.data.copy_(values[0])
    out.sin().sum().backward()
    return get_gradients(model)


def freeze_layer(model, x):
    model.other.requires_grad_(False)
    result = run_training_step(model, x)
    model.other.requires_grad_(True)
    return result


def run_smaller_batch(model, x):
    return run_training_step(model, x[:3].detach().requires_grad_())


def evaluate(model, x):
    with torch.no_grad():
        outputs = [model.eval()(x * scale) for scale in range(6)]
    model.train()
    return outputs


def scale_gradients(model, x):
    scaler, optimizer = (
        torch.amp.GradScaler(x.device.type),
        torch.optim.SGD(model.parameters(), 1e-4),
    )
    model.zero_grad()
    scaler.scale(model(x).sin().mean()).backward()
    scaler.step(optimizer)
    return get_gradients(model)


def run_in_checkpoint(model, x):
    checkpoint(model, x, use_reentrant=False).sin().sum().backward()
    checkpoint(model, x, use_reentrant=True).sin().sum().backward()
    return get_gradients(model)


def run_on_other_stream(model, x):
    if not x.is_cuda:
        return None
    stream = torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        results = [run_training_step(model, x) for _ in range(5)]
    torch.cuda.synchronize()
    return results


USES = [
    *(run_training_step, accumulate_gradients, keep_outputs_and_gradients, run_several_forwards),
    *(skip_backward, retain_graph, apply_gradient_penalty, take_batched_gradients),
    *(mutate_input_after_forward, mutate_output, step_optimizer, replace_parameter),
    *(move_parameter_data, freeze_layer, run_smaller_batch, evaluate, scale_gradients),
    *(run_in_checkpoint, run_on_other_stream, take_batched_gradients_with_history),
    *(apply_penalty_with_gradient_hooks, backward_to_subsets_with_a_step_between),
    assign_data_after_forward,
]


def assert_same_use(use, models, device, seed):
    results = []
    for model in models:
        torch.manual_seed(seed)
        x = make_input(device)
        result = use(model, x)
        results.append((result, x.grad, model.state_dict(), torch.rand(1, device=device)))
    assert_close(*results)


@pytest.mark.parametrize("use", USES)
def test_replayed_model_matches_eager(use, replay_device, device):
    models = make_models(device)
    warm_up(*models, device=device)
    for seed in range(2):
        assert_same_use(use, models, device, seed)
    warm_up(*models, device=device)
    launch_count = replay_device.launch_count
    assert_same_use(run_training_step, models, device, 2)
    assert replay_device.launch_count == launch_count + 2


def test_third_derivative_of_replayed_call_matches_eager(replay_device, device):
    models = make_models(device, norm=nn.Tanh())  # that of PyTorch's batch norm is wrong
    warm_up(*models, device=device)
    assert_same_use(take_third_derivative, models, device, 0)
    assert models[0].fusion_report.replays[""].is_replayed


@pytest.mark.parametrize("seed", range(4))
def test_random_sequence_of_uses_matches_eager(seed, replay_device, device):
    rng, models = random.Random(seed), make_models(device)
    for index in range(40):
        use = rng.choice(USES) if rng.random() < 0.5 else step_optimizer
        assert_same_use(use, models, device, index)
    assert replay_device.launch_count > 10


def test_replay_gives_the_same_bits_as_no_replay(replay_device, device):
    template, states = Network().float().to(device), []
    step_count = 500 if device == "cuda" else 10
    for cuda_graphs in True, False:
        torch.manual_seed(0)
        model = fuse(copy.deepcopy(template), cuda_graphs=cuda_graphs)
        optimizer = torch.optim.Adam(model.parameters())
        for _ in range(step_count):
            optimizer.zero_grad()
            for _ in range(2):
                with torch.autocast(device, torch.bfloat16):
                    out = model(make_input(device).detach().float())
                out.float().square().mean().backward()
            optimizer.step()
        states.append(model.state_dict())
    assert_close(*states, rtol=0, atol=0)
    assert replay_device.launch_count == 2 * (2 * step_count - policy.WARMUP_CALL_COUNT)


class TwoHeads(Network):
    def forward(self, x):
        return super().forward(x), self.unused(x).tanh(), x.detach() > 0


def test_outputs_can_have_separate_backwards(replay_device, device):
    def use_both_outputs(model, x):
        first, second, mask = model(x)
        (first.sin().sum() + second.sum()).backward()
        return mask, get_gradients(model)

    def use_outputs_separately(model, x):
        model.zero_grad()
        first, second, _ = model(x)
        first.sin().sum().backward()
        gradients = get_gradients(model)
        torch.optim.SGD(model.conv.parameters(), 0.1).step()
        other = model(x)[0].detach()
        second.sum().backward()
        return gradients, other, get_gradients(model)

    models = make_models(device, TwoHeads)
    for seed, use in enumerate([use_both_outputs] * 5 + [use_outputs_separately]):
        assert_same_use(use, models, device, seed)
    assert replay_device.launch_count == 5


def test_hooks_behind_an_unused_output_are_not_called(replay_device, device):
    model, gradients = make_models(device, TwoHeads)[0], []
    for _ in range(4):
        sum(out.sum() for out in model(make_input(device))[:2]).backward()
    model.unused.weight.register_hook(gradients.append)
    model(make_input(device))[0].sum().backward()
    assert (gradients, replay_device.launch_count) == ([], 2)


def test_recomputation_starts_from_the_buffers_of_forward(replay_device, device):
    class MovingScale(Network):
        def __init__(self):
            super().__init__()
            self.register_buffer("scale", torch.ones(()))

        def forward(self, x):
            return super().forward(x) * self.scale.mul_(0.9).clone()

    models = make_models(device, MovingScale)
    warm_up(*models, device=device)
    assert_same_use(apply_gradient_penalty, models, device, 0)
    assert replay_device.launch_count == 4


def test_argument_updated_with_the_output_does_not_keep_the_call_pending(replay_device, device):
    model = make_models(device)[0]
    for step in range(8):
        hidden = make_input(device) * 2
        hidden += model(hidden)
        if step < 4:
            hidden.sum().backward()
    assert replay_device.launch_count == 2 + 4


@pytest.mark.parametrize(
    ("finish", "reason"),
    [
        (lambda model, x, out: (out, out.sin()), "computed from another output"),
        (lambda model, x, out: (out, out.detach()[0]), "shares its memory"),
        (lambda model, x, out: (out, x), "shares its memory"),
        (lambda model, x, out: (out[:1].expand(5, -1, -1, -1),), "expanded"),
        (lambda model, x, out: (out + x.mul_(2),), "mutates an argument"),
        (
            lambda model, x, out: (out + torch.tensor([1.0, 2.0], device=x.device)[0],),
            "work on the host",
        ),
        (lambda model, x, out: (torch.fft.fft(out).real * 2,), "work on the host"),
    ],
)
def test_unsafe_graph_is_not_replayed(finish, reason, replay_device, device):
    class Unsafe(Network):
        def forward(self, x):
            return finish(self, x, super().forward(x))

    def use_outputs(model, x):
        outputs = model(x * 1)
        sum(out.sin().sum() for out in outputs).backward()
        return outputs, get_gradients(model)

    models = make_models(device, Unsafe)
    for seed in range(6):
        assert_same_use(use_outputs, models, device, seed)
    assert reason in models[0].fusion_report.replays[""].reason
    assert replay_device.launch_count == 0


@pytest.mark.parametrize("message", ["second time", "modified by an inplace"])
def test_invalid_backward_raises_as_in_eager(message, replay_device, device):
    models = make_models(device)
    warm_up(*models, device=device)
    for model in models:
        loss = model(make_input(device)).sum()
        if message == "second time":
            loss.backward()
        else:
            model.other.weight.detach().add_(1)
        with pytest.raises(RuntimeError, match=message):
            loss.backward()
    assert models[0].fusion_report.replays[""].is_replayed


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, nullcontext])
def test_frozen_model_is_replayed_and_updates_its_buffers(mode, replay_device, device):
    models = make_models(device)
    versions = []
    for model in models:
        model.requires_grad_(False)

    def run_forward(model, x):
        with mode():
            out = model(x.detach())
        versions.append(model.norm.num_batches_tracked._version)
        return out, out.is_inference()

    for seed in range(6):
        assert_same_use(run_forward, models, device, seed)
    assert replay_device.launch_count == 3 and versions[-2] > versions[-4]


@pytest.mark.parametrize("release", ["delete", "revert", "move"])
def test_recording_is_freed_without_garbage_collection(release, replay_device, device):
    if (release, device) == ("move", "cpu"):
        pytest.skip("an emulated graph owns the parameters' memory")
    references, initialize = [], policy.Recording.__init__

    def record(recording, *arguments):
        references.append(weakref.ref(recording))
        initialize(recording, *arguments)

    model = make_models(device)[0]
    with mock.patch.object(policy.Recording, "__init__", record):
        warm_up(model, device=device)
    gc.collect()
    gc.disable()
    try:
        assert references[0]() is not None
        model = {"delete": lambda m: None, "revert": revert, "move": nn.Module.cpu}[release](model)
        assert references[0]() is None
    finally:
        gc.enable()


@pytest.mark.parametrize(
    "edit",
    [
        lambda model: setattr(model.norm, "eps", 0.5),
        lambda model: model.conv.weight.data.mul_(2),
        lambda model: setattr(model.conv.bias, "data", model.conv.bias + 1),
        nn.Module.train,
    ],
    ids=["attribute", "values", "memory", "mode"],
)
def test_early_launch_after_an_edit_gives_the_eager_result(edit, replay_device, device):
    def infer(model, x):
        with torch.no_grad():
            return model(x)

    models = [model.eval() for model in make_models(device)]
    for seed in range(6):
        assert_same_use(infer, models, device, seed)
    call = models[0]._compiled_call_impl
    (entry,), launch_counts = call.entries, []

    def count_launches_and_check_guards(*arguments):
        launch_counts.append(replay_device.launch_count)
        return entry.check_guards(*arguments)

    call.entries = [entry._replace(check_guards=count_launches_and_check_guards)]
    assert_same_use(infer, models, device, 6)
    assert launch_counts == [replay_device.launch_count] == [4]
    for model in models:
        with torch.no_grad():
            edit(model)
    for seed in range(7, 9):
        assert_same_use(infer, models, device, seed)


@pytest.mark.parametrize("layer", ["dropout", "norm"])
def test_graph_with_side_effects_is_not_launched_early(layer, replay_device, device):
    def infer(model, x):
        with torch.no_grad():
            return model(x)

    models = make_models(device)
    for seed in range(9):
        for model in models:
            getattr(model.eval(), layer).train(seed < 8)
        assert_same_use(infer, models, device, seed)
    assert replay_device.launch_count == 5


def test_batched_weight_casts_support_a_gradient_penalty(replay_device, device):
    template, results = Network().to(device), []
    template.other.weight.requires_grad_(False)
    for cuda_graphs in True, False:
        torch.manual_seed(0)
        model = fuse(copy.deepcopy(template), cuda_graphs=cuda_graphs)
        for step in range(6):
            model.zero_grad()
            x = make_input(device).detach().float().requires_grad_()
            with torch.autocast(device, torch.bfloat16):
                loss = model(x).float().square().mean()
            if step == 5:
                loss = torch.autograd.grad(loss, x, create_graph=True)[0].square().sum()
            loss.backward()
        results.append(get_gradients(model))
        if cuda_graphs:
            assert model._compiled_call_impl.entries[0].replayable.cast
    assert_close(*results, rtol=0.02, atol=1e-5)
    assert replay_device.launch_count == 6
