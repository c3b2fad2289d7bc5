"""Each patch is needed, and none changes what other libraries compute."""

import re
import sys
from pathlib import Path

import pytest

from support import wandb_files
from support.megatron_flags import SPEC
from support.processes import run, run_python

HERE = Path(__file__).parent
NO_GPU = {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": 1}
SYMPTOMS = {
    "cuda_device": "in current_device",
    "cuda_tensor_types": "Wrapped parameters must be one of",
    "cuda_streams": r"torch\.cuda\.(synchronize|\w*[sS]tream\w*)\(",
    "cuda_random_state": "in get_rng_state",
    "cuda_only_libraries": "it would use Transformer Engine on a CPU",
    "compiled_fusions": "a fusion was compiled",
    "random_state_tracker": "the tracker has no state of its own",
    "rotary_device": r"torch\.device\(.cuda.",
    "checkpoint_writer": "a helper process imported the script again",
    "writer_lifetime": "a writer outlived its rank",
    "pipeline_sends": "an output was freed before it was sent",
    "all_to_all_sizes": "all_to_all_single..: incompatible function arguments",
    "router_without_transformer_engine": "name 'te_general_gemm' is not defined",
    "classes_without_transformer_engine": "isinstance.. arg 2 must be a type",
    "recompute_without_transformer_engine": "name 'FP8GlobalStateManager' is not defined",
    "own_experts_with_biases": "is a view and is being modified inplace",
    "torch_norm_under_sequence_parallelism": "sequence parallel not supported",
    "distributed_optimizer_steps": r"assert len\(steps\) == 1",
    "muon_package": "argument: 'nesterov'|Muon lacks a package",
    "typing_override": "cannot import name 'override'",
    "warning_prefixes": "skip_file_prefixes. is an invalid keyword",
    "pretended_cluster": "is_te_min_version|Only transformer-engine>=",
    "model_specs": "multi-token prediction has no layer of ours|Invalid spec: ModuleSpec",
    "prediction_with_a_spec": "local variable 'use_te'",
    "checkpoint_save": "Megatron's layer would load our buckets",
    "checkpoint_load": "a sparse run went on as a dense one",
    "step_end": "the balancing bias stood still",
    "optimizer_groups": "the experts went to Adam",
    "muon_on_stacks": "Muon took all experts for one matrix",
    "fsdp_wrappers": "FSDP was not refused",
    "upcycling": "The experts type .* is not supported by upcycling",
    "traceable_model": r"data-dependent expression(?s:.*)random.py:\d+ in fork",
}
# Their probe is a whole script on `megatron.training`.
START_UP_SYMPTOMS = {
    "cuda_presence": "Megatron requires CUDA",
    "training_start_up": "Failed to compile the C.. dataset helper",
}
WITH_TRAINING = (
    f"{HERE / 'pretrain_with_training.py'} {SPEC} --num-experts 4 "
    "--moe-aux-loss-coeff 0.01 --disable-bias-linear --num-layers 1 --hidden-size 16 "
    "--num-attention-heads 2 --seq-length 16 --max-position-embeddings 16 --micro-batch-size 1 "
    "--mock-data --tokenizer-type NullTokenizer --vocab-size 99 --num-workers 0 --train-iters 2 "
    "--lr 0.01 --eval-iters 0 --eval-interval 9 --no-one-logger --distributed-backend gloo "
    "--transformer-impl local --no-rope-fusion --no-masked-softmax-fusion "
    "--no-gradient-accumulation-fusion --no-persist-layer-norm"
)
# Faults that one version alone has. The other probes run on the installed one.
FOR_OLD_PYTHON = ("typing_override", "warning_prefixes")
OF_NEWEST = ("rotary_device", *FOR_OLD_PYTHON)
OF_OLDEST = (
    "checkpoint_writer", "writer_lifetime", "router_without_transformer_engine",
    "recompute_without_transformer_engine", "prediction_with_a_spec",
)  # fmt: skip


def probe(megatron, tiny, folder, *names, skipped="", **options):
    env = NO_GPU | megatron.env | {"MOE_LAYERS_SKIP_PATCHES": skipped}
    launcher = (sys.executable, "-m", "moe_megatron")
    return run(*launcher, HERE / "probes.py", tiny, folder, *names, env=env, **options)


def start_up(newest, folder, skipped="", more="", ranks=1, **options):
    torchrun = ("-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1")
    torchrun += (f"--nproc-per-node={ranks}",)
    env = NO_GPU | newest.env | {"MOE_LAYERS_SKIP_PATCHES": skipped, "CXX": "false"}
    env |= wandb_files.OFFLINE
    command = (sys.executable, *torchrun, "-m", "moe_megatron", *f"{WITH_TRAINING} {more}".split())
    return run(*command, env=env, cwd=folder, **options)


def test_every_patch_has_a_probe(one_rank):
    assert {*one_rank.patch_names()[0]} == SYMPTOMS.keys() | START_UP_SYMPTOMS.keys()


@pytest.mark.cold
@pytest.mark.slow
def test_every_probe_passes_with_the_patches(installed, tiny, tmp_path):
    probe(installed, tiny, tmp_path, *SYMPTOMS)


@pytest.mark.parametrize("name", SYMPTOMS)
@pytest.mark.slow
def test_a_probe_fails_without_its_patch(installed, newest, tiny, tmp_path, name):
    if name in OF_OLDEST and installed.is_newest:
        pytest.skip("this megatron-core does not have the fault")
    if name in FOR_OLD_PYTHON and sys.version_info >= (3, 12):
        pytest.skip("this Python has it")
    megatron = newest if name in OF_NEWEST else installed
    result = probe(megatron, tiny, tmp_path, name, skipped=name, check=False)
    assert result.returncode != 0
    assert re.search(SYMPTOMS[name], result.stdout.partition("Traceback")[2]), result.stdout[-1500:]


@pytest.mark.cold
@pytest.mark.slow
def test_megatrons_training_loop_runs_with_the_patches(newest, tmp_path):
    more = "--sparse-attention topk --sparse-attention-scorer indexer --log-interval 2 "
    more += "--save run --load run --save-interval 9 --override-opt_param-scheduler"
    printed = start_up(newest, tmp_path, more=more).stdout
    assert "after training is done" in printed
    assert re.findall(r"step (\d) \| indexer_loss", printed) == ["2"]
    resumed = start_up(newest, tmp_path, more=f"{more} --train-iters 4").stdout
    assert re.findall(r"step (\d) \| indexer_loss", resumed) == ["4"]


@pytest.mark.slow
def test_every_stages_routing_reaches_wandb_from_megatrons_loop(newest, tmp_path):
    """Megatron's writers are on the last stage, which here has no MoE layer."""
    more = "--pipeline-model-parallel-size 2 --num-layers 4 --moe-layer-freq [1,1,0,0] "
    more += "--sparse-attention topk --sparse-attention-scorer indexer --tensorboard-dir board "
    more += "--wandb-project moe --wandb-exp-name stock --wandb-save-dir logged --log-interval 1"
    start_up(newest, tmp_path, more=more, ranks=2)
    logged = wandb_files.history(tmp_path)
    for step in (1, 2):
        assert {"lm loss", "moe/indexer_loss", "starved_experts/layer_1"} <= logged[step].keys()
        assert logged[step]["busiest_expert/layer_2"] >= 1
        # Megatron logs the mean of its layers too.
        theirs = logged[step]["load_balancing_loss"]
        assert logged[step]["moe/balance_loss"] == pytest.approx(theirs, rel=1e-5)


@pytest.mark.parametrize("name", START_UP_SYMPTOMS)
@pytest.mark.slow
def test_megatrons_training_loop_does_not_start_without_its_patch(newest, tmp_path, name):
    result = start_up(newest, tmp_path, name, check=False)
    assert result.returncode != 0
    assert re.search(START_UP_SYMPTOMS[name], result.stdout), result.stdout[-5000:]


BYSTANDER = """
import sys, torch, transformers
from moe_megatron import compat

functions = lambda: (torch.empty, torch.compile, torch.cuda.manual_seed, torch.cuda.is_available)
before = functions()
compat.install(for_script=True)
assert functions() == before
with torch.device("meta"):
    assert torch.empty(1).is_meta

config = transformers.MixtralConfig(
    vocab_size=32, hidden_size=16, intermediate_size=12, num_hidden_layers=1,
    num_attention_heads=2, num_key_value_heads=2, num_local_experts=4, initializer_range=0.3,
)
tokens, built = torch.arange(12)[None], transformers.MixtralForCausalLM(config).eval()
built.save_pretrained(sys.argv[1])
loaded = transformers.MixtralForCausalLM.from_pretrained(sys.argv[1])
torch.testing.assert_close(loaded(tokens).logits, built(tokens).logits)

traced = torch.compile(lambda x: x.to(torch.half) + torch.ones(1), backend="eager", fullgraph=True)
assert traced(torch.ones(1)).item() == 2
# What a program that drives Megatron does by itself.
torch.cuda.set_device(0)
torch.nn.Linear(1, 1).cuda().to("cuda")(torch.ones(1, device=torch.cuda.current_device()))
torch.cuda.synchronize()
"""


@pytest.mark.slow
def test_other_libraries_keep_the_real_torch(tmp_path):
    """With torch's factories replaced, `from_pretrained` gives Mixtral wrong logits."""
    run_python(BYSTANDER, tmp_path, env=NO_GPU, warm=True)


def test_modules_that_were_imported_before_the_patches_get_them_too():
    code = """
from megatron.core.tensor_parallel import random
from moe_megatron import compat
compat.install()
random.get_cuda_rng_tracker().add("probe", 1)
"""
    run_python(code, env=NO_GPU, warm=True)
