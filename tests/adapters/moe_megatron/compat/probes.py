"""For each patch, something that fails without it.

Usage: python -m moe_megatron probes.py FLAGS FOLDER NAME...
It has no `if __name__` guard, as many scripts have none.
"""

import sys
from pathlib import Path

import torch
from megatron.core import tensor_parallel, utils
from megatron.core.fusions.fused_bias_gelu import bias_gelu
from megatron.core.transformer.torch_norm import WrappedTorchNorm
from megatron.core.transformer.transformer_config import TransformerConfig

from moe_megatron.compat import hooks
from support import megatron_cases as cases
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


def router_without_transformer_engine():
    cases.train(STOCK, 1)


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


def traceable_model():
    model = cases.start(f"{OURS} --num-layers 1").model.module.eval()
    tokens, future = torch.arange(5)[None], torch.ones(1, 1, 5, 5, dtype=torch.bool).triu(1)
    with hooks.traceable_model(model):
        traced = torch.export.export(model, (tokens, tokens.clone(), future))
    inputs = (tokens.flip(1), tokens, future)
    torch.testing.assert_close(traced.module()(*inputs), model(*inputs))


for name in NAMES:
    globals()[name]()
