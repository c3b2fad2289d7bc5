"""`python -m moe_megatron SCRIPT`, and the cures that it installs."""

import importlib.util
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from moe_megatron.compat import cuda_stand_ins, megatron_faults  # noqa: F401
from moe_megatron.compat.registry import CURES
from support.megatron_flags import SPEC
from support.processes import run

NO_GPU = {"CUDA_VISIBLE_DEVICES": ""}
SCRIPT = """
import sys, torch, neighbour
from megatron.core.transformer.spec_utils import import_module
from moe_megatron.own_options import from_environment
print(__name__, sys.argv[1:], from_environment(), import_module(sys.argv[2:4]).module.__name__)
print(torch.zeros(1, device="cuda").cuda().device, torch.cuda.is_available(), torch.zeros(1).type())
"""


def launch(*arguments, **options):
    return run(sys.executable, "-m", "moe_megatron", *arguments, env=NO_GPU, **options)


def test_a_script_gets_its_own_flags_and_the_cures(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    (tmp_path / "neighbour.py").touch()
    output = launch(
        tmp_path / "script.py", *SPEC.split(), "--moe-backend=cpp", "--moe-b", "1"
    ).stdout
    theirs = [*SPEC.split(), "--moe-b", "1"]
    assert f"__main__ {theirs} {{'backend': 'cpp'}} LayerWithFusedMoE" in output
    assert "cpu False torch.FloatTensor" in output


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("missing.py", "missing.py is not a file"),
        ("script.py --moe-backend cpp", "--moe-backend would have no effect: add --spec"),
        (f"script.py {SPEC} --moe-dropout 2", "--moe-dropout=2.0 is not allowed"),
    ],
)
def test_bad_use_is_refused(tmp_path, arguments, message):
    (tmp_path / "script.py").touch()
    result = launch(*arguments.split(), cwd=tmp_path, check=False)
    assert result.returncode == 2
    assert message in result.stdout


# Trains Megatron's own layer, saves and resumes. It has no `if __name__` guard, as
# many scripts have not.
TRAIN = """
import sys, torch
from moe_megatron.pretrain.loop import main
main(sys.argv[1:])
main([*sys.argv[1:], "--train-iters", "2"])
from megatron.core.transformer.torch_norm import WrappedTorchNorm
from megatron.core.transformer.transformer_config import TransformerConfig
sizes = {"num_layers": 1, "hidden_size": 8, "num_attention_heads": 2}
config = TransformerConfig(**sizes, tensor_model_parallel_size=2, sequence_parallel=True)
WrappedTorchNorm(config, 8)
assert not torch._dynamo.utils.counters["frames"], "something was compiled"
from megatron.core.tensor_parallel import get_cuda_rng_tracker
before = torch.get_rng_state()
with get_cuda_rng_tracker().fork():
    torch.rand(1)
assert torch.equal(torch.get_rng_state(), before), "the tracker has no state of its own"
"""
WITH_TRAINING = (
    f"{Path(__file__).with_name('pretrain_with_training.py')} {SPEC} --num-experts 4 "
    "--moe-aux-loss-coeff 0.01 --disable-bias-linear --num-layers 1 --hidden-size 16 "
    "--num-attention-heads 2 --seq-length 16 --max-position-embeddings 16 --micro-batch-size 1 "
    "--mock-data --tokenizer-type NullTokenizer --vocab-size 99 --num-workers 0 --train-iters 2 "
    "--lr 0.01 --eval-iters 0 --eval-interval 9 --no-one-logger --distributed-backend gloo "
    "--transformer-impl local --no-rope-fusion --no-masked-softmax-fusion "
    "--no-gradient-accumulation-fusion --no-persist-layer-norm"
)
HAS_TRAINING = importlib.util.find_spec("megatron.training") is not None
FOR_TRAINING = ("cuda_presence", "training_start_up")
FOR_OLD_VERSIONS = ("checkpoint_writer", "router_without_transformer_engine")
FOR_NEW_VERSIONS = (*FOR_TRAINING, "rotary_device", "start-up")


@pytest.fixture(scope="module")
def outcomes(tiny, tmp_path_factory):
    """The result of the probe that concerns a cure, without that cure; and of both with all."""
    folder = tmp_path_factory.mktemp("cures")
    (folder / "train.py").write_text(TRAIN)

    def probe(name):
        train = (
            f"train.py {tiny} --bf16 --train-iters 1 --position-embedding-type rope "
            f"--use-distributed-optimizer --save {folder / name}"
        )
        starts = name in (*FOR_TRAINING, "start-up")
        launcher = [
            "-m",
            "torch.distributed.run",
            "--standalone",
            "--local-addr",
            "127.0.0.1",
        ] * starts
        command = WITH_TRAINING if starts else train
        env = NO_GPU | {"MOE_LAYERS_SKIP_CURES": name, "OMP_NUM_THREADS": 1, "CXX": "false"}
        return run(
            sys.executable,
            *launcher,
            "-m",
            "moe_megatron",
            *command.split(),
            env=env,
            cwd=folder,
            check=False,
        )

    absent = FOR_OLD_VERSIONS if HAS_TRAINING else FOR_NEW_VERSIONS
    names = [name for name in (*CURES, "train", "start-up") if name not in absent]
    with ThreadPoolExecutor(2) as pool:
        return dict(zip(names, pool.map(probe, names), strict=True))


@pytest.mark.parametrize("name", CURES)
def test_a_probe_fails_without_its_cure_and_passes_with_it(outcomes, name):
    if name not in outcomes:
        pytest.skip("this version of megatron-core does not hold what it cures")
    cured = outcomes["start-up" if name in FOR_TRAINING else "train"]
    assert cured.returncode == 0, cured.stdout[-3000:]
    assert outcomes[name].returncode != 0
