"""`moe-layers export` on what Megatron saved."""

import onnxruntime
import pytest
import torch
import torch.nn.functional as F

from support.megatron_flags import SPEC
from support.processes import FIXTURES, run

LLAMA_LIKE = (
    "--swiglu --disable-bias-linear --normalization RMSNorm --position-embedding-type rope "
    "--rotary-base 50 --num-query-groups 2 --untie-embeddings-and-output-weights "
    "--moe-layer-freq [0,1] --moe-preset deepseek_v3 --moe-router-topk 2"
)
DEEPSEEK_LIKE = (
    f"{LLAMA_LIKE} --num-query-groups 4 --multi-latent-attention --q-lora-rank 8 --kv-lora-rank 8 "
    "--qk-head-dim 6 --qk-pos-emb-head-dim 4 --v-head-dim 4 --qk-layernorm --mtp-num-layers 1"
)


@pytest.mark.parametrize("model", [LLAMA_LIKE, DEEPSEEK_LIKE], ids=["Llama", "DeepSeek, with TE"])
def test_onnx_runtime_gives_the_loss_that_megatron_gives(one_rank, tiny, tmp_path, model):
    flags = f"{tiny} {SPEC} {model} --save {tmp_path}"
    if model == LLAMA_LIKE:
        one_rank.train(flags, 3, save=True)
    else:
        one_rank.of("support.megatron_dense").as_with_te("train", flags, 3, save=True)
    ((tokens, labels, loss),) = one_rank.loss_of_next_step(flags)
    run("moe-layers", "export", tmp_path, tmp_path / "model.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    logits = torch.from_numpy(session.run(["logits"], {"tokens": tokens.numpy()})[0])
    assert F.cross_entropy(logits.mT, labels).item() == pytest.approx(loss, abs=1e-5)


def test_what_cannot_be_exported_is_refused_by_name(one_rank, tiny, tmp_path):
    one_rank.train(f"{tiny} {SPEC} --sparse-attention bigbird --save {tmp_path}", 1, save=True)
    for source, message in (
        (tmp_path, "--sparse-attention"),
        (FIXTURES / "megatron_format_1", "does not describe its model"),
    ):
        ((status, said),) = one_rank.command("export", source, tmp_path / "model.onnx")
        assert (status, message in said) == (2, True), said
    assert not (tmp_path / "model.onnx").exists()
