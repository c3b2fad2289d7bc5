"""How `auto` picks a back end and checks it."""

import contextvars

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from moe_layers import Exchange, MoE, MoEConfig
from moe_layers.kernels import select
from moe_layers.kernels.cpp_backend import experts as cpp
from moe_layers.kernels.ops.experts import Buffers
from moe_layers.kernels.ops.experts_check import Variant, self_check_results
from support.oracle import FUNCTIONS
from support.processes import run_python


@pytest.fixture(autouse=True)
def first_use(monkeypatch):
    monkeypatch.setattr(select, "_chosen", {})
    monkeypatch.setattr(select, "_warned", set())


def backend_of(device="cpu", dtype=torch.float32, **options):
    layer = MoE(MoEConfig(8, 8, 4, **options), device=device, dtype=dtype)
    return layer(torch.randn(3, 8, device=device, dtype=dtype)).stats.backend


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize(
    ("device", "fastest"), [("cpu", "cpp"), pytest.param("cuda", "triton", marks=pytest.mark.gpu)]
)
def test_auto_takes_the_fastest(device, fastest, dtype):
    for index, activation in enumerate(FUNCTIONS):
        options = {"activation": activation, "bias": index % 2 == 0, "dropout": index % 3 / 10}
        assert backend_of(device, dtype, **options) == fastest


@pytest.mark.skipif(torch.cuda.is_available(), reason="the kernels run on the GPU here")
@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_the_triton_kernels_pass_the_self_check(monkeypatch, dtype):
    monkeypatch.setitem(select._FASTEST, "cpu", "triton")
    assert backend_of(dtype=dtype, bias=True, dropout=0.1) == "triton"


def test_a_wrong_gradient_fails_the_check_with_one_warning(monkeypatch):
    def wrong(*arguments, right=cpp.backward):
        gradients = right(*arguments)
        if gradients.w_out is not None:
            gradients.w_out[-1, -16:] = 0
        return gradients

    monkeypatch.setattr(cpp, "backward", wrong)
    with pytest.warns(RuntimeWarning, match="'cpp' cannot run: its self-check is off") as caught:
        assert backend_of() == backend_of() == backend_of(dtype=torch.bfloat16) == "torch"
    assert len(caught) == 1


def test_the_check_disturbs_neither_random_state_nor_checkpointing():
    layer = MoE(MoEConfig(8, 8, 4))
    x = torch.randn(3, 8, requires_grad=True)
    before = torch.get_rng_state()
    checkpoint(lambda x: layer(x).hidden, x, use_reentrant=False).sum().backward()
    assert torch.equal(torch.get_rng_state(), before)
    assert x.grad.any()


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_first_use_under_a_func_transform_condemns_no_back_end():
    layer = MoE(MoEConfig(8, 8, 4))
    found = []
    torch.func.grad(lambda x: found.append(layer.experts.backend(x.dtype)) or x)(torch.ones(()))
    assert found == ["cpp"]


def test_first_use_under_inference_mode():
    with torch.inference_mode():
        assert backend_of() == "cpp"


def test_a_named_back_end_never_falls_back():
    with pytest.raises(select.BackendError, match=r"backend='cpp' cannot run: .*float64"):
        backend_of(dtype=torch.float64, backend="cpp")
    code = (
        "import torch; from moe_layers import *; "
        "MoE(MoEConfig(8, 8, 4, backend='triton'))(torch.ones(8))"
    )
    assert "it runs on CUDA, and the layer is on cpu" in run_python(code, check=False).stdout


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_first_use_under_torch_compile():
    layer, x = MoE(MoEConfig(8, 8, 4, bias=True)), torch.randn(5, 8)
    found = torch.compile(lambda x: layer(x).hidden, backend="aot_eager", fullgraph=True)(x)
    expected = layer(x)
    assert expected.stats.backend == "cpp"
    gradients = [
        torch.autograd.grad(y.sum(), [*layer.parameters()]) for y in (found, expected.hidden)
    ]
    torch.testing.assert_close(*gradients)


def test_a_back_end_that_overwrites_a_buffer_fails_the_check(monkeypatch):
    def overwriting(*arguments, right=cpp.backward):
        buffers = [one and one._replace(add=False) for one in arguments[-1]]
        return right(*arguments[:-1], Buffers(*buffers))

    monkeypatch.setattr(cpp, "backward", overwriting)
    assert backend_of() == "cpp"
    with pytest.warns(RuntimeWarning, match="its self-check is off"):
        assert backend_of(exchange=Exchange(chunks=2)) == "torch"


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(
    "sizes", [(256, 96, 16, 4), (16, 512, 1, 8), (60, 28, 130, 1), (1, 1, 2, 2), (3, 5, 3, 1)]
)
def test_a_right_back_end_passes_the_check_at_a_layers_own_sizes(sizes, dtype):
    """As on a GPU, where the reference takes only the experts that are at work."""
    variant, cpu = Variant(*sizes, "squared_relu", True, False, dtype), torch.device("cpu")
    contextvars.copy_context().run(
        select._compare, lambda backend: [*self_check_results(backend, variant, cpu, dtype)],
        cpp, select.load("torch", "experts"), cpu, select._TOLERANCE[dtype],
    )  # fmt: skip
