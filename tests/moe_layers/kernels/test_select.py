"""How `auto` picks a back end and checks it."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from moe_layers import MoE, MoEConfig
from moe_layers.kernels import select
from moe_layers.kernels.cpp_backend import experts as cpp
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


@pytest.mark.parametrize("sizes", [(2048, 768), (4096, 14336), (1536, 1408), (600, 280)])
def test_the_self_check_on_a_gpu_meets_the_layers_own_tiles(sizes):
    from moe_layers.kernels.ops.experts import _trial_widths
    from moe_layers.kernels.triton_backend.expert_tiles import _HOPPER, candidates

    def tiles(width, hidden):
        aligned = not (width % 16 or hidden % 16)
        return [
            candidates(kernel, 90, torch.bfloat16, columns, 150, aligned)[0]
            for kernel in _HOPPER
            for columns in (width, hidden, 2 * hidden)
        ]

    assert tiles(*_trial_widths(MoEConfig(*sizes, 8), torch.device("cuda"))) == tiles(*sizes)
