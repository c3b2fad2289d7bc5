"""For each patch, something that fails without it.

Usage: python -m moe_megatron probes.py FLAGS FOLDER NAME...
It has no `if __name__` guard, as many scripts have none.
"""

import importlib.util
import os
import runpy
import sys
import time
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import psutil
import torch
from megatron import core
from megatron.core import optimizer, tensor_parallel, utils
from megatron.core.fusions.fused_bias_gelu import bias_gelu
from megatron.core.pipeline_parallel import p2p_communication, schedules
from megatron.core.transformer.torch_norm import WrappedTorchNorm
from megatron.core.transformer.transformer_config import TransformerConfig

from moe_megatron.compat import hooks, validation
from support import megatron_cases as cases
from support import megatron_layer_cases, megatron_optimizers, megatron_stacks
from support.megatron_flags import SPEC

assert __name__ == "__main__", "a helper process imported the script again"
_, STOCK, FOLDER, *NAMES = sys.argv
OURS = f"{STOCK} {SPEC}"


def cuda_device():
    utils.GlobalMemoryBuffer().get_tensor((1,), torch.float32, "probe")


def cuda_tensor_types():
    cases.start(f"{STOCK} --bf16")


def cuda_streams():
    cases.train(f"{STOCK} --save {FOLDER}/streams", 1, save=True)


def cuda_random_state():
    cases.start(STOCK)


def cuda_only_libraries():
    (package := Path(FOLDER, "site/transformer_engine/pytorch")).mkdir(parents=True)
    (package / "optimizers.py").write_text("FusedAdam = FusedSGD = None")
    with mock.patch.object(sys, "path", [f"{FOLDER}/site", *sys.path]):
        again = runpy.run_path(optimizer.__file__, run_name="megatron.core.optimizer.again")
    assert again["USING_PYTORCH_OPTIMIZER"], "it would use Transformer Engine on a CPU"


def compiled_fusions():
    def refuse(*_):
        raise AssertionError("a fusion was compiled")

    with torch.compiler.set_stance(force_backend=refuse):
        bias_gelu(torch.ones(2), torch.ones(2))


def random_state_tracker():
    cases.start(STOCK)
    before = torch.get_rng_state()
    with tensor_parallel.get_cuda_rng_tracker().fork():
        torch.rand(1)
    assert torch.equal(torch.get_rng_state(), before), "the tracker has no state of its own"


def rotary_device():
    cases.train(f"{STOCK} --position-embedding-type rope", 1)


def checkpoint_writer():
    cases.train(f"{STOCK} --save {FOLDER}/writer", 1, save=True)


def writer_lifetime():
    """A rank is killed while its writer waits on a pipe that nobody reads."""
    name = "megatron.core.dist_checkpointing.strategies.filesystem_async"
    if importlib.util.find_spec(name) is None:
        return
    writer = importlib.import_module(name)
    os.mkfifo(file := f"{FOLDER}/pipe")
    if (pid := os.fork()) == 0:
        writer._results_queue = None
        write = writer.FileSystemWriterAsync.write_preloaded_data_multiproc
        write([], False, 0, [(file, "key", ([], []))], writer._get_write_results_queue())
        os._exit(1)
    rank = psutil.Process(pid)
    while len(helpers := rank.children()) < 2:  # the results' queue, and the writer
        time.sleep(0.05)
    rank.kill()
    rank.wait()

    def is_alive(helper):
        try:
            return helper.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    deadline = time.monotonic() + 3
    while (alive := list(filter(is_alive, helpers))) and time.monotonic() < deadline:
        time.sleep(0.05)
    for helper in alive:
        helper.kill()
    assert not alive, "a writer outlived its rank"


def pipeline_sends():
    """gloo keeps the tensor that it is given, and reads its memory when the next stage is ready."""
    cases.start(STOCK)
    output, unused = torch.ones(8), ("tensor_send_prev", "tensor_recv_prev", "tensor_recv_next")
    with mock.patch.object(torch.distributed, "isend") as send:
        p2p_communication._p2p_ops(
            tensor_send_next=output, **dict.fromkeys(unused), group=torch.distributed.group.WORLD,
            prev_pipeline_rank=0, next_pipeline_rank=0,
        )  # fmt: skip
    schedules.deallocate_output_tensor(output, True)
    assert send.call_args.kwargs["tensor"].numel() == 8, "an output was freed before it was sent"


def all_to_all_sizes():
    """On one rank Megatron sends nothing, so this passes on the sizes that it would have used."""
    run = cases.start(f"{STOCK} --moe-token-dispatcher-type alltoall")
    dispatcher = run.model.module.decoder.layers[0].mlp.token_dispatcher
    dispatcher.input_splits, dispatcher.output_splits = torch.tensor([[3], [3]])
    dispatcher.output_splits_tp = dispatcher.num_out_tokens = None
    dispatcher.num_global_tokens_per_local_expert = None
    dispatcher._maybe_dtoh_and_synchronize(dispatcher.cuda_dtoh_point, torch.tensor([3]))
    sizes = dispatcher.output_splits, dispatcher.input_splits
    torch.distributed.all_to_all_single(torch.empty(3), torch.ones(3), *sizes)


def router_without_transformer_engine():
    cases.train(STOCK, 1)


def classes_without_transformer_engine():
    cases.train(f"{OURS} --multi-latent-attention --position-embedding-type rope", 1)


def recompute_without_transformer_engine():
    cases.train(f"{OURS} --recompute-granularity selective --recompute-modules layernorm", 1)


def own_experts_with_biases():
    cases.train(f"{STOCK} --bf16", 1)


def torch_norm_under_sequence_parallelism():
    sizes = {"num_layers": 1, "hidden_size": 8, "num_attention_heads": 2}
    config = TransformerConfig(**sizes, tensor_model_parallel_size=2, sequence_parallel=True)
    assert WrappedTorchNorm(config, 8).weight.sequence_parallel


def distributed_optimizer_steps():
    flags = f"{STOCK} --use-distributed-optimizer --save {FOLDER}/steps"
    cases.train(flags, 1, save=True)
    cases.train(flags, 1)


def typing_override():
    importlib.import_module("megatron.core.models.gpt")


def model_specs():
    flags = f"{OURS} --mtp-num-layers 1 --position-embedding-type rope"
    layers = megatron_stacks.with_stack("stock", "start", flags).moe_layers
    assert len(layers) == 3, "multi-token prediction has no layer of ours"


def warning_prefixes():
    cases.start(STOCK)


def prediction_with_a_spec():
    """The builder has the one fault of 0.16's `gpt_builders.py`."""
    if not core.__version__.startswith("0.16."):
        return
    Path(FOLDER, "gpt_builders.py").write_text(
        "GPTModel, import_module = dict, tuple\n"
        "def gpt_builder(args):\n"
        "    if args.spec is None: use_te = False\n"
        "    return GPTModel(transformer_layer_spec=None, use_te=use_te)\n"
    )
    with mock.patch.object(sys, "path", [FOLDER, *sys.path]):
        build = importlib.import_module("gpt_builders").gpt_builder
    model = build(args := SimpleNamespace(spec=["ours"], mtp_num_layers=1))
    assert (model["transformer_layer_spec"], args.spec) == (("ours",), ["ours"])


def checkpoint_save():
    Path(folder := f"{FOLDER}/buckets").mkdir()
    flags = f"{STOCK} --use-distributed-optimizer"
    cases.pass_buckets(f"{flags} {SPEC}", f"{flags} {SPEC}", folder)
    names = Path(folder, ".metadata").read_bytes()
    assert b"optimizer.distributed.dp_group" not in names, "Megatron's layer would load our buckets"


def checkpoint_load():
    flags = f"{OURS} --save {FOLDER}/sparse"
    cases.train(f"{flags} --sparse-attention bigbird", 1, save=True)
    assert "--sparse-attention" in cases.refusal(flags), "a sparse run went on as a dense one"


def step_end():
    run = cases.start(f"{OURS} --moe-router-score-function sigmoid --moe-router-enable-expert-bias")
    run.train_step()
    assert run.moe_layers[0].router.balancing.bias.any(), "the balancing bias stood still"


def optimizer_groups():
    refusal = megatron_optimizers.optimizer_refusal(OURS, optimizer="soap")
    assert "--optimizer soap" in refusal, "the experts went to Adam"


def muon_package():
    cases.start(f"{OURS} --optimizer muon").train_step()


def muon_on_stacks():
    muon = getattr(optimizer, "emerging_optimizers", optimizer.muon).TensorParallelMuon
    muon = muon.__new__(muon)
    vars(muon).update(pg_collection=None, mode="blockwise", tp_mode="blockwise", split_qkv=False)
    muon.scaled_orthogonalize_fn = lambda matrix, *_, **__: matrix / matrix.norm()
    stack = torch.ones(2, 1, 1)
    assert muon.orthogonalize(stack, stack).equal(stack), "Muon took all experts for one matrix"


def pretended_cluster():
    with validation.pretended_cluster({}):
        TransformerConfig(num_layers=1, num_attention_heads=1, num_moe_experts=2, fp8="e4m3")


def fsdp_wrappers():
    refusals = megatron_optimizers.fsdp_refusals(OURS)
    assert "--use-megatron-fsdp" in "".join(refusals), "FSDP was not refused"


def upcycling():
    megatron_layer_cases.upcycled(STOCK, 1)


def traceable_model():
    unfused = "--window-size [4,4]"  # keeps Megatron's own attention
    model = cases.start(f"{OURS} --num-layers 1 {unfused}").model.module.eval()
    tokens, future = torch.arange(5)[None], torch.ones(1, 1, 5, 5, dtype=torch.bool).triu(1)
    with hooks.traceable_model(model):
        traced = torch.export.export(model, (tokens, tokens.clone(), future))
    inputs = (tokens.flip(1), tokens, future)
    torch.testing.assert_close(traced.module()(*inputs), model(*inputs))


for name in NAMES:
    globals()[name]()
