import copy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.optim import swa_utils

from fastmb import CascadeGCN, pretrain
from tests import reference
from tests.factories import make_small_dataset

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def make_model(device, shape=(41, 23), layers=(1, 0, 2), dim=16, **options):
    """A cascade whose blocks have similar magnitudes, and its dense adjacency matrices."""
    observed = torch.rand(len(layers), *shape) < 0.1
    model = CascadeGCN(
        [tensor.to_sparse() for tensor in observed], dim=dim, layers=layers, **options
    )
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, std=dim**-0.5)
    return model.to(device), observed.to(device)


def assert_matches_reference(model, output, expected, tolerance=2e-5):
    """Compare two outputs, and their gradients for the trainable parameters of `model`."""
    reference.assert_close(output, expected, tolerance)
    grad_output = torch.randn_like(output)
    parameters = [p for p in model.parameters() if p.requires_grad]
    grads = (torch.autograd.grad(tensor, parameters, grad_output) for tensor in (output, expected))
    for actual_grad, expected_grad in zip(*grads, strict=True):
        reference.assert_close(actual_grad, expected_grad, tolerance)


@given(
    layers=st.lists(st.integers(0, 3), min_size=1, max_size=6),
    dim=st.sampled_from([1, 7, 16, 64]),
    transform=st.booleans(),
    aggregate=st.sampled_from(["sum", "last", "concat"]),
    combine=st.sampled_from(["mean", "sum"]),
)
def test_cascade_random_options_match_reference(
    graph_backend, layers, dim, transform, aggregate, combine
):
    options = {"transform": transform, "aggregate": aggregate, "combine": combine}
    model, observed = make_model(
        graph_backend.device, layers=layers, dim=dim, backend=graph_backend.name, **options
    )
    assert_matches_reference(model, torch.cat(model()), reference.cascade(model, observed))


# Both sides of the linear kernels' limits: multiples of the lane count, 64 and 128 columns.
@pytest.mark.parametrize("dim", [50, 64, 68, 128, 130])
@pytest.mark.parametrize(
    ("dtype", "tolerance"), [(torch.float32, 3e-6), (torch.bfloat16, 3e-2), (torch.float16, 4e-3)]
)
def test_cascade_dims_and_dtypes_match_reference(graph_backend, dim, dtype, tolerance):
    model, observed = make_model(
        graph_backend.device, (200, 70), (1, 2, 1, 1, 1), dim, backend=graph_backend.name
    )
    output = torch.cat(model.to(dtype)())
    assert output.dtype == dtype
    assert_matches_reference(model, output, reference.cascade(model, observed), tolerance)


@pytest.mark.parametrize("dim", [7, 64, 130])
def test_cascade_autocast_lowers_output(graph_backend, dim):
    model, observed = make_model(graph_backend.device, dim=dim, backend=graph_backend.name)
    with torch.autocast(graph_backend.device, torch.bfloat16):
        output = torch.cat(model())
    assert output.dtype == torch.bfloat16
    assert_matches_reference(model, output, reference.cascade(model, observed), 3e-2)


def test_cascade_edge_weights_match_reference(graph_backend):
    model, observed = make_model(graph_backend.device, layers=(1, 2, 1), backend=graph_backend.name)
    weighted = observed * torch.rand_like(observed, dtype=torch.float32)
    weighted[1] = observed[1]
    edge_weights = [weighted[0][observed[0]], None, weighted[2][observed[2]]]
    output = torch.cat(model(edge_weights=edge_weights))
    assert_matches_reference(model, output, reference.cascade(model, weighted))


@pytest.mark.parametrize("aggregate", ["sum", "last", "concat"])
@pytest.mark.parametrize(
    "frozen", [(), ("user_transforms",), ("user_transforms", "item_transforms")]
)
def test_cascade_unused_output_and_frozen_transforms_match_reference(
    graph_backend, aggregate, frozen
):
    model, observed = make_model(
        graph_backend.device, aggregate=aggregate, backend=graph_backend.name
    )
    for name in frozen:
        model.get_parameter(name).requires_grad_(False)
    assert_matches_reference(model, model()[0], reference.cascade(model, observed)[:41])


@pytest.mark.parametrize("transform", [False, True])
@pytest.mark.parametrize("aggregate", ["sum", "last", "concat"])
def test_cascade_second_derivative_matches_reference(graph_backend, aggregate, transform):
    model, observed = make_model(
        graph_backend.device, aggregate=aggregate, transform=transform, backend=graph_backend.name
    )

    def compute_gradient(output):
        grads = torch.autograd.grad(output.sin().sum(), list(model.parameters()), create_graph=True)
        return torch.cat([grad.flatten() for grad in grads])

    outputs = torch.cat(model()), reference.cascade(model, observed)
    assert_matches_reference(model, *map(compute_gradient, outputs))


def test_cascade_float64_passes_gradcheck():
    model, _ = make_model("cpu", (4, 5), dim=2)
    parameters = dict(model.double().named_parameters())

    def run_model(*tensors):
        return torch.func.functional_call(model, dict(zip(parameters, tensors, strict=True)))

    assert torch.autograd.gradcheck(run_model, tuple(parameters.values()))
    assert torch.autograd.gradgradcheck(run_model, tuple(parameters.values()))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("transform", [False, True])
def test_cascade_op_passes_opcheck(device, transform):
    model, _ = make_model(device, layers=(0, 2), transform=transform)
    embeddings = model.user_embedding.weight, model.item_embedding.weight
    arrays = [array for graph in model.graphs for array in graph.get_arrays(torch.float32)]
    reverse_entries = [None, model.graphs[1].reverse_entries]
    transforms = model.user_transforms, model.item_transforms
    constants = (*transforms, arrays, reverse_entries, [0, 2], "mean")
    torch.library.opcheck(torch.ops.fastmb.cascade, (*embeddings, *constants, transform, "auto"))
    with torch.no_grad():
        grads = [None, None, *(torch.randn_like(emb) for emb in embeddings)]
        blocks = [emb.detach() for emb in embeddings] if transform else []
        transforms = [tensor.detach() if transform else None for tensor in constants[:2]]
        arguments = (grads, blocks, *transforms, *constants[2:], "auto")
    torch.library.opcheck(torch.ops.fastmb.cascade_backward, arguments)


@pytest.mark.parametrize("device", DEVICES)
def test_cascade_compiled_with_edge_weights_matches_reference(device):
    model, observed = make_model(device, aggregate="concat")
    weighted = observed * torch.rand_like(observed, dtype=torch.float32)
    edge_weights = [weights[mask] for weights, mask in zip(weighted, observed, strict=True)]
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    output = torch.cat(compiled(edge_weights=edge_weights))
    assert_matches_reference(model, output, reference.cascade(model, weighted))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("origin", ["cpu", "moved to meta", "built on meta"])
def test_cascade_to_empty_then_load_state_dict_restores_output(device, origin):
    data = make_small_dataset()
    source_model = CascadeGCN(data, dim=16).to(device)
    with torch.device("meta" if origin == "built on meta" else "cpu"):
        model = CascadeGCN(data, dim=16)
    if origin == "moved to meta":
        model = copy.deepcopy(model.to("meta"))
    model.to_empty(device=device).load_state_dict(source_model.state_dict())
    assert all(map(torch.equal, model(), source_model()))


@pytest.mark.parametrize("transform", [False, True])
@pytest.mark.parametrize("aggregate", ["sum", "last", "concat"])
def test_cascade_one_behavior_is_lightgcn_and_uses_every_parameter(aggregate, transform):
    model, observed = make_model("cpu", layers=(2,), aggregate=aggregate, transform=transform)
    embeddings = model.user_embedding.weight, model.item_embedding.weight
    expected = torch.cat(reference.propagate(observed[0], *embeddings, 2))
    assert_matches_reference(model, torch.cat(model()), expected)
    assert len(model.state_dict()) == (4 if transform else 2)  # model files have these keys


def test_cascade_rejects_transforms_shape_mismatch():
    model, _ = make_model("cpu")
    model.item_transforms = torch.nn.Parameter(torch.ones(2, 16, 8))
    with pytest.raises(ValueError, match="item_transforms has shape"):
        model()


def test_cascade_edge_indices_and_external_embeddings_match_reference():
    observed = torch.rand(2, 8, 5) < 0.4
    edges = [matrix.nonzero().T for matrix in observed]
    model = CascadeGCN(edges, dim=4, layers=2, embeddings=False, num_users=8, num_items=5)
    users, items = torch.randn(8, 4), torch.randn(5, 4)
    reference.assert_close(
        torch.cat(model(users, items)), reference.cascade(model, observed, users, items)
    )
    with pytest.raises(TypeError, match="user_emb"):
        model()


def test_cascade_graphs_follow_device_and_are_absent_from_state_dict():
    model = CascadeGCN(make_small_dataset(), dim=16)
    assert set(model.state_dict()) == {
        "user_embedding.weight",
        "item_embedding.weight",
        "user_transforms",
        "item_transforms",
    }
    rounded = copy.deepcopy(model).bfloat16().float()
    rounded.load_state_dict(model.state_dict())
    assert torch.equal(rounded()[0], model()[0])
    assert all(array.is_meta for array in model.to("meta").graphs[0].get_arrays(torch.float32))


def test_cascade_averaged_model_with_buffers_keeps_graphs():
    model, _ = make_model("cpu")
    average = swa_utils.get_ema_multi_avg_fn(0.999)
    averaged_model = swa_utils.AveragedModel(model, multi_avg_fn=average, use_buffers=True)
    for _ in range(3):
        averaged_model.update_parameters(model)
    graphs = model.graphs[0], averaged_model.module.graphs[0]
    assert all(map(torch.equal, *(graph.get_arrays(torch.float32) for graph in graphs)))


@pytest.mark.parametrize("options", [{"layers": (1, 2)}, {"layers": -1}, {"aggregate": "max"}])
def test_cascade_invalid_option_raises_with_name(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        CascadeGCN(make_small_dataset(), **options)


def test_pretrain_increases_target_recall():
    data = make_small_dataset()
    target_mask = torch.from_numpy(data["buy"].toarray()).bool()

    def compute_recall_at_10(model):
        users, items = model()
        return target_mask.gather(1, (users @ items.T).topk(10).indices).sum() / target_mask.sum()

    model = CascadeGCN(data, dim=32, layers=2)
    initial_recall = compute_recall_at_10(model)
    assert compute_recall_at_10(pretrain(model, epochs=20)) > max(1.5 * initial_recall, 0.4)
