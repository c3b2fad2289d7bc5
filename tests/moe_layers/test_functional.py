"""`functional.experts`: the caller's routing and weights."""

import pytest
import torch
import torch.nn.functional as F

from moe_layers import BackendError, ConfigError, MoEConfig, functional
from support.backends import on_every_backend
from support.oracle import FUNCTIONS, assert_close, make_layer


def arguments(device="cpu", tokens=23, activation="swiglu", biases=("b_in", "b_out")):
    """With a choice made twice, and choices that are skipped, whose scores are not finite."""
    projected = 20 if activation.endswith("glu") else 10
    chosen = torch.randint(4, (tokens, 3))
    chosen[0], chosen[1], chosen[2] = 2, torch.tensor([4, -1, 2**40]), torch.tensor([1, 9, 0])
    shapes = {"x": (tokens, 12), "scores": (tokens, 3), "w_in": (4, projected, 12)}
    shapes |= {"w_out": (4, 12, 10)}
    shapes |= {name: (4, projected if name == "b_in" else 12) for name in biases}
    found = {name: 0.5 * torch.randn(shape) for name, shape in shapes.items()}
    found["scores"][1] = torch.nan
    found = {name: value.to(device).requires_grad_() for name, value in found.items()}
    return found | {"experts": chosen.to(device), "activation": activation}


def by_definition(x, experts, scores, w_in, w_out, activation, b_in=None, b_out=None):
    def linear(x, weight, bias, number):
        return F.linear(x, weight[number].double(), bias if bias is None else bias[number].double())

    def expert(number, token):
        hidden = FUNCTIONS[activation](linear(token, w_in, b_in, number))
        return linear(hidden, w_out, b_out, number)

    def row(token, chosen, weights):
        parts = [w * expert(e, token) for e, w in zip(chosen, weights, strict=True) if 0 <= e < 4]
        return sum(parts, 0 * token)

    return torch.stack([*map(row, x.double(), experts.tolist(), scores)])


def results(function, given, **options):
    inputs = {name: one for name, one in given.items() if getattr(one, "requires_grad", False)}
    y = function(**given, **options)
    grads = torch.autograd.grad(y.float().square().sum(), [*inputs.values()])
    return {"y": y} | dict(zip(inputs, grads, strict=True))


@on_every_backend
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(
    ("activation", "biases"),
    [("swiglu", ("b_in", "b_out")), ("gelu", ("b_in",)), ("relu", ("b_out",)), ("geglu", ())],
)
def test_the_output_and_every_gradient(backend, device, activation, biases):
    given = arguments(device, activation=activation, biases=biases)
    assert_close(results(functional.experts, given, backend=backend), results(by_definition, given))


@on_every_backend
def test_autocast_computes_in_half_and_keeps_the_gradients_dtypes(backend, device):
    given = arguments(device)
    given["scores"] = given["scores"].detach().nan_to_num().bfloat16().requires_grad_()
    with torch.autocast(device, dtype=torch.bfloat16):
        found = results(functional.experts, given, backend=backend)
    assert (found["y"].dtype, found["w_in"].dtype) == (torch.bfloat16, torch.float32)
    assert_close(found, results(by_definition, given), 2 * torch.finfo(torch.bfloat16).eps)


@pytest.mark.parametrize("backend", ["auto", "torch"])
def test_it_compiles_once_for_all_token_counts(backend):
    torch.compiler.reset()
    compiled = torch.compile(functional.experts, backend="aot_eager", fullgraph=True, dynamic=True)
    for tokens in (23, 31):
        given = arguments(tokens=tokens)
        with torch.compiler.set_stance("default" if tokens == 23 else "fail_on_recompile"):
            assert_close(results(compiled, given, backend=backend), results(by_definition, given))


def test_it_exports():
    class Model(torch.nn.Module):
        def forward(self, given):
            return functional.experts(**given)

    given = arguments()
    exported = torch.export.export(Model(), (given,)).module()
    assert_close({"y": exported(given)}, {"y": by_definition(**given)})


def test_the_layer_is_built_on_it(monkeypatch):
    layer, x = make_layer(MoEConfig(12, 10, 4)), torch.randn(9, 12)
    out, weights = layer(x), (layer.experts.w_in, layer.experts.w_out)
    assert torch.equal(functional.experts(x, *out.route[:2], *weights), out.hidden)
    monkeypatch.setattr(functional, "experts", lambda x, *_, **__: torch.ones_like(x))
    assert layer(x).hidden.eq(1).all()


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"activation": "swigul"}, ConfigError, "did you mean swiglu"),
        ({"backend": "cuda"}, ConfigError, "backend='cuda' is not allowed"),
        ({"dropout": 1}, ConfigError, "dropout=1 is not allowed"),
        ({"dtype": torch.int8}, ConfigError, "dtype=torch.int8 is not allowed"),
        ({"backend": "cpp", "dtype": torch.float64}, BackendError, "no torch.float64 kernels"),
        ({"x": [[0.0]]}, TypeError, "x is a list"),
        ({"w_in": None}, TypeError, "w_in is a NoneType"),
        ({"x": torch.ones(1, 23, 12)}, ValueError, "flatten the batch"),
        ({"x": torch.ones(23, 12).half()}, ValueError, "cast one of them, or use autocast"),
        ({"experts": torch.ones(23, 3)}, ValueError, "experts has dtype torch.float32"),
        ({"experts": torch.ones(22, 3).int()}, ValueError, r"it must be \[23, k\]"),
        ({"scores": torch.ones(23, 2)}, ValueError, r"it must be \[23, 3\], like experts"),
        ({"scores": torch.ones(23, 3, device="meta")}, ValueError, "scores is on meta"),
        ({"w_out": torch.ones(4, 10, 12)}, ValueError, r"it must be \[experts, 12, hidden_dim\]"),
        ({"activation": "relu"}, ValueError, r"w_in .* it must be \[4, 10, 12\], for relu"),
        ({"b_out": torch.ones(12)}, ValueError, r"b_out has shape \[12\]: it must be \[4, 12\]"),
        ({"max_rows": 2.5}, ConfigError, "max_rows=2.5 is not allowed"),
        ({"max_rows": 3}, RuntimeError, "more choices than max_rows"),
    ],
)
def test_bad_input_is_refused_with_its_remedy(changes, error, message):
    with pytest.raises(error, match=message):
        functional.experts(**arguments() | changes)
