"""Dense masked attention, sharing no code with the sparse one."""

import torch


def token_mask(attention, batch, queries, keys, padding=None, documents=None):
    """bool [batch, heads or 1, queries, keys]."""
    ids = torch.zeros(batch, keys) if documents is None else documents.cpu()
    number, position = torch.zeros(2, batch, keys, dtype=torch.long)
    for at in range(1, keys):
        same = ids[:, at] == ids[:, at - 1]
        number[:, at], position[:, at] = number[:, at - 1] + ~same, (position[:, at - 1] + 1) * same
    block = position // attention.block
    mask = attention.layout.cpu()[:, block[:, :, None], block[:, None, :]].transpose(0, 1)
    mask = mask & (number[:, None, :, None] == number[:, None, None, :])
    if padding is not None:
        mask = mask & ~padding.cpu()[:, None, None, :]
    return (mask.tril() if attention.causal else mask)[:, :, keys - queries :]


def expected_results(attention, tensors, grad, dtype=torch.float64, keep=1.0, **masks):
    inputs = {name: x.detach().to("cpu", dtype).requires_grad_() for name, x in tensors.items()}
    q, k, v = (inputs[name] for name in "qkv")
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    mask = token_mask(attention, len(q), q.shape[2], k.shape[2], **masks)
    scores = q @ k.mT * (attention.scale or q.shape[3] ** -0.5) + inputs.get("bias", 0)
    weights = scores.masked_fill(~mask, torch.finfo(dtype).min).softmax(-1) * mask
    return _results((weights * keep) @ v, inputs, grad.to("cpu", dtype))


def found_results(attention, tensors, grad, padding=None, documents=None):
    inputs = {name: x.detach().requires_grad_() for name, x in tensors.items()}
    return _results(
        attention(**inputs, key_padding_mask=padding, document_ids=documents), inputs, grad
    )


def _results(out, inputs, grad):
    gradients = torch.autograd.grad(out, list(inputs.values()), grad)
    return {"out": out.detach()} | dict(zip(inputs, gradients, strict=True))


def projections(
    batch, heads, length, dim, *, key_heads=None, queries=None, device="cpu", dtype=None
):
    """q, k and v as a host makes them, strided; and a gradient."""

    def normal(heads, length):
        return torch.randn(length, batch, heads, dim).to(device, dtype).permute(1, 2, 0, 3)

    q, grad = (normal(heads, length if queries is None else queries) for _ in range(2))
    return {
        "q": q,
        "k": normal(key_heads or heads, length),
        "v": normal(key_heads or heads, length),
    }, grad
