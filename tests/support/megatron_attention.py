"""Worker functions for the sparse attention in Megatron."""

import torch

from moe_layers.parallel.sizes import zigzag
from support.megatron_cases import start

# isort: split
from megatron.core.inference.contexts import StaticInferenceContext
from megatron.core.packed_seq_params import PackedSeqParams


def decoded_and_whole(flags):
    """A layer's outputs: token by token from Megatron's KV cache, and in one pass."""
    model = start(flags).model.module.eval().requires_grad_(False)
    layer, context = model.decoder.layers[0], StaticInferenceContext(2, 96)
    x, outputs = torch.randn(90, 2, layer.config.hidden_size), []
    for part in x.split([87, 1, 1, 1]):
        options = {"inference_context": context, "rotary_pos_emb": model.rotary_pos_emb(96)}
        outputs.append(layer(part, None, **options)[0])
        context.sequence_len_offset += len(part)
    return torch.cat(outputs), layer(x, None, rotary_pos_emb=model.rotary_pos_emb(90))[0]


def with_the_same_weights(flags, more, steps):
    """The records without `more`, and with it."""
    results, weights = [], {}
    for own in (flags, f"{flags} {more}"):
        run = start(own)
        for name, weight in run.model.named_parameters():
            weight.data.copy_(weights.setdefault(name, weight.detach().clone()))
        results.append([run.train_step() for _ in range(steps)])
    return results


def _state(run):
    state = run.model.state_dict()
    return {name: one.clone() for name, one in state.items() if torch.is_tensor(one)}


def state_at_the_start(flags):
    return _state(start(flags))


def what_each_step_moves(flags, steps):
    run, records, moved = start(flags), [], []
    for _ in range(steps):
        before = _state(run)
        records.append(run.train_step())
        moved.append([name for name, now in _state(run).items() if not now.equal(before[name])])
    return records, moved


def attend_to_documents(flags):
    """A self-attention's outputs for this rank's tokens of two documents, and those tokens."""
    model = start(flags).model.module
    attention, group = model.decoder.layers[0].self_attention, model.pg_collection.cp
    x = torch.randn(192, 1, 16, generator=torch.Generator().manual_seed(0))
    ids, bounds = torch.arange(192) >= 84, torch.tensor([0, 84, 192], dtype=torch.int32)
    packed = PackedSeqParams("thd", cu_seqlens_q=bounds, cu_seqlens_kv=bounds)
    found = {}
    for way, parts in (("masked", [0, 192]), ("packed", bounds.tolist())):
        spans = zigzag(parts, group.rank(), group.size())
        found[f"{way} tokens"] = own = torch.cat([torch.arange(*span) for span in spans])
        mask = ~(ids[:, None] == ids).tril()[None, None, own] if way == "masked" else None
        found[way] = attention(
            x[own], mask, rotary_pos_emb=model.rotary_pos_emb(192, packed_seq=mask is None),
            packed_seq_params=packed if mask is None else None,
        )[0].detach()  # fmt: skip
    if group.size() == 1:
        parts = x.split([84, 108])
        apart = [
            attention(one, None, rotary_pos_emb=model.rotary_pos_emb(len(one))) for one in parts
        ]
        found["apart"] = torch.cat([out.detach() for out, _ in apart])
    return found
