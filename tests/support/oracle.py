"""The layer written out plainly, sharing no code with it."""

import torch
import torch.nn.functional as F

from moe_layers import GLU, Init, MoE

FUNCTIONS = {
    "geglu_tanh": lambda h: F.gelu(h.chunk(2, -1)[0], approximate="tanh") * h.chunk(2, -1)[1],
    "swiglu": lambda h: F.silu(h.chunk(2, -1)[0]) * h.chunk(2, -1)[1],
    "geglu": lambda h: F.gelu(h.chunk(2, -1)[0]) * h.chunk(2, -1)[1],
    "gelu": F.gelu,
    "gelu_tanh": lambda h: F.gelu(h, approximate="tanh"),
    "relu": F.relu,
    "squared_relu": lambda h: F.relu(h) ** 2,
}


def relative_error(found, expected):
    found, expected = found.detach().cpu().double(), expected.detach().cpu().double()
    assert found.shape == expected.shape
    return ((found - expected).norm() / expected.norm().clamp(min=1e-30)).item()


def make_layer(config, groups=None, **factory):
    """A layer whose biases are not zero, and whose router has opinions."""

    def normal(std):
        return lambda tensor: tensor.normal_(std=std)

    std = config.model_dim**-0.5
    init = Init(
        router=normal(std), w_in=normal(std), w_out=normal(config.hidden_dim**-0.5),
        router_bias=normal(0.3), b_in=normal(0.3), b_out=normal(0.3),
    )  # fmt: skip
    return MoE(config, groups, init=init, **factory)


def activated(h, activation, glu):
    if glu == GLU():
        return FUNCTIONS[activation](h)
    gate, up = h.chunk(2, -1)
    if glu.clamp:
        gate, up = gate.clamp(max=glu.clamp), up.clamp(min=-glu.clamp, max=glu.clamp)
    if activation == "geglu":
        return F.gelu(gate) * (up + glu.offset)
    return gate * torch.sigmoid(glu.sigmoid_slope * gate) * (up + glu.offset)


def _expert(config, weights, expert, x, keep=1.0):
    def linear(x, name):
        bias = weights[f"experts.{name}_proj.bias"][expert] if config.bias else None
        return F.linear(x, weights[f"experts.w_{name}"][expert], bias)

    return linear(activated(linear(x, "in"), config.activation, config.glu) * keep, "out")


def _route(config, weights, x, chosen=None):
    wide = torch.promote_types(x.dtype, torch.float32)
    logits = x.to(wide) @ weights["router.weight"].to(wide).T
    if config.routing.bias:
        logits = logits + weights["router.bias"]
    probs = logits.softmax(-1)
    chosen = probs.topk(config.top_k).indices if chosen is None else chosen
    scores = probs.gather(1, chosen)
    renormalize = config.routing.renormalize
    if renormalize or (renormalize is None and config.top_k > 1):
        scores = scores / scores.sum(-1, keepdim=True)
    share = chosen.flatten().bincount(minlength=config.num_experts).to(wide) / chosen.numel()
    balance = config.num_experts * (share * probs.mean(0)).sum()
    z = logits.logsumexp(-1).square().mean()
    return scores, chosen, config.losses.balance * balance + config.losses.z * z


def per_token(config, weights, x, keep=None, chosen=None):
    """One token and one expert at a time. `keep` is [tokens, k, hidden], dropout's multipliers."""
    scores, chosen, aux_loss = _route(config, weights, x, chosen)
    split = {name: weight.unbind() for name, weight in weights.items()}
    rows = [
        sum(
            score * _expert(config, split, expert, token, 1.0 if keep is None else keep[t, j])
            for j, (score, expert) in enumerate(zip(scores[t], chosen[t].tolist(), strict=True))
        )
        for t, token in enumerate(x)
    ]
    return torch.stack(rows), aux_loss


def per_expert(config, weights, x):
    """The usual loop over experts: what plain PyTorch gives in a half dtype."""
    scores, chosen, aux_loss = _route(config, weights, x)
    y = torch.zeros_like(x)
    for expert in range(config.num_experts):
        tokens, place = (chosen == expert).nonzero(as_tuple=True)
        part = _expert(config, weights, expert, x[tokens]) * scores[tokens, place, None].to(x.dtype)
        y = y.index_add(0, tokens, part)
    return y, aux_loss


def reference_results(function, layer, x, grad, dtype=torch.float64, **options):
    """The output, the loss and every gradient of `function`, by name."""
    weights = {
        name: weight.detach().to("cpu", dtype).requires_grad_()
        for name, weight in layer.named_parameters()
    }
    x = x.detach().to("cpu", dtype).requires_grad_()
    y, aux_loss = function(layer.config, weights, x, **options)
    return _results(y, aux_loss, grad.cpu(), {"x": x, **weights})


def layer_results(layer, x, grad, padding_mask=None):
    x = x.detach().requires_grad_()
    out = layer(x, padding_mask)
    return _results(out.hidden, out.aux_loss, grad, {"x": x, **dict(layer.named_parameters())})


def _results(y, aux_loss, grad, inputs):
    gradients = torch.autograd.grad(
        [y, aux_loss], list(inputs.values()), [grad.to(y.dtype), torch.ones_like(aux_loss)]
    )
    return {"y": y.detach(), "aux_loss": aux_loss.detach()} | dict(
        zip(inputs, gradients, strict=True)
    )


def assert_close(found, expected, tolerance=2e-5):
    assert found.keys() == expected.keys()
    errors = {name: relative_error(found[name], expected[name]) for name in expected}
    assert all(error <= tolerance for error in errors.values()), errors


def assert_same_bits(found, expected):
    assert found.keys() == expected.keys()
    assert [name for name in expected if not torch.equal(found[name], expected[name])] == []
