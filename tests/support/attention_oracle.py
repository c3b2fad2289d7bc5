"""Dense masked attention, sharing no code with the sparse one."""

import torch

from moe_layers import layouts


def places(batch, keys, documents=None):
    """Each token's document, and its position there."""
    ids = torch.zeros(batch, keys) if documents is None else documents.cpu()
    number, position = torch.zeros(2, batch, keys, dtype=torch.long)
    for at in range(1, keys):
        same = ids[:, at] == ids[:, at - 1]
        number[:, at], position[:, at] = number[:, at - 1] + ~same, (position[:, at - 1] + 1) * same
    return number, position


def dense_mask(causal, batch, queries, keys, padding=None, documents=None):
    """bool [batch, 1, queries, keys]."""
    number, _ = places(batch, keys, documents)
    mask = number[:, None, :, None] == number[:, None, None, :]
    if padding is not None:
        mask = mask & ~padding.cpu()[:, None, None, :]
    return (mask.tril() if causal else mask)[:, :, keys - queries :]


def chosen_mask(blocks, block, keys, documents=None):
    """bool [batch, key heads, queries, keys]."""
    of_keys = places(len(blocks), keys, documents)[1] // block
    return (blocks.cpu()[..., None] == of_keys[:, None, None, None]).any(3)


def token_mask(attention, batch, queries, keys, padding=None, documents=None, blocks=None):
    """bool [batch, heads or key heads or 1, queries, keys]."""
    position, pattern = places(batch, keys, documents)[1], attention.pattern
    rows, columns = position[:, keys - queries :, None], position[:, None, :]
    if blocks is not None:
        mask = chosen_mask(blocks, attention.block, keys, documents)
    elif isinstance(pattern, layouts.Window):
        mask = (((rows - columns).abs() < pattern.size) | (columns < pattern.first_tokens))[:, None]
    else:
        grid = attention.layout.cpu()
        mask = grid[:, rows // attention.block, columns // attention.block].transpose(0, 1)
    return mask & dense_mask(attention.causal, batch, queries, keys, padding, documents)


def masked_weights(q, k, mask, scale=None, softcap=None, bias=0, sink_logits=None):
    k, mask = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, mask))
    scores = q @ k.mT * (scale or q.shape[3] ** -0.5)
    scores = (softcap * (scores / softcap).tanh() if softcap else scores) + bias
    scores = scores.masked_fill(~mask, torch.finfo(q.dtype).min)
    if sink_logits is not None:
        scores = torch.cat([scores, sink_logits[:, None, None].expand(*q.shape[:3], 1)], -1)
    return scores.softmax(-1)[..., : k.shape[2]] * mask


def masked_results(mask, tensors, grad, dtype=torch.float64, keep=1.0, **options):
    inputs = {name: x.detach().to("cpu", dtype).requires_grad_() for name, x in tensors.items()}
    weights = masked_weights(mask=mask, **options, **{k: x for k, x in inputs.items() if k != "v"})
    v = inputs["v"].repeat_interleave(weights.shape[1] // inputs["v"].shape[1], 1)
    return results((weights * keep) @ v, inputs, grad.to("cpu", dtype))


def expected_results(attention, tensors, grad, dtype=torch.float64, keep=1.0, **masks):
    q, k = tensors["q"], tensors["k"]
    mask = token_mask(attention, len(q), q.shape[2], k.shape[2], **masks)
    options = {"scale": attention.scale, "softcap": attention.softcap}
    return masked_results(mask, tensors, grad, dtype, keep, **options)


def found_results(attention, tensors, grad, padding=None, documents=None):
    inputs = {name: x.detach().requires_grad_() for name, x in tensors.items()}
    out = attention(**inputs, key_padding_mask=padding, document_ids=documents)
    return results(out, inputs, grad)


def results(out, inputs, grad):
    gradients = torch.autograd.grad(out, list(inputs.values()), grad)
    return {"out": out.detach()} | dict(zip(inputs, gradients, strict=True))


def projections(
    batch, heads, length, dim, *, key_heads=None, queries=None, width=None, device="cpu", dtype=None
):
    """q, k and v as a host makes them, strided; and a gradient. `width` is that of the values."""

    def normal(heads, length, dim):
        return torch.randn(length, batch, heads, dim).to(device, dtype).permute(1, 2, 0, 3)

    rows, width = length if queries is None else queries, width or dim
    q, grad = normal(heads, rows, dim), normal(heads, rows, width)
    k, v = (normal(key_heads or heads, length, size) for size in (dim, width))
    return {"q": q, "k": k, "v": v}, grad
