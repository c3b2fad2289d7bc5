"""Worker functions for the dense attention, and for checkpoints of Transformer Engine (TE)."""

import contextlib
from unittest import mock

import torch
import torch.distributed as dist

from support import measuring
from support import megatron_cases as cases

# isort: split
from megatron.core import optimizer, parallel_state, tensor_parallel
from megatron.core.inference.contexts import StaticInferenceContext
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer.dot_product_attention import DotProductAttention
from megatron.core.transformer.enums import AttnMaskType
from megatron.core.transformer.transformer_config import TransformerConfig
from megatron.core.transformer.transformer_layer import TransformerLayer

from moe_layers.attention import dense
from moe_megatron.model.attention import DenseCoreAttention
from moe_megatron.pretrain import setup

LENGTH, HEADS, DIM = 24, 4, 6
STARTS = ([0, 4, 16], [0, 12])  # of the documents of two sequences


def _build(kind=DenseCoreAttention, mask_type="causal", options=None, **fields):
    sizes = {"num_layers": 4, "hidden_size": HEADS * DIM, "num_attention_heads": HEADS}
    config = TransformerConfig(**sizes | {"attention_dropout": 0.0, "init_method_std": 1} | fields)
    parallel_state.destroy_model_parallel()
    parallel_state.initialize_model_parallel(context_parallel_size=config.context_parallel_size)
    setup.seed_everything(0)
    return kind(
        config=config, layer_number=3, attn_mask_type=AttnMaskType[mask_type],
        attention_type="self", pg_collection=ProcessGroupCollection.use_mpu_process_groups(),
        **options or {},
    )  # fmt: skip


def _inputs(batch=2, groups=HEADS, value_dim=DIM, length=LENGTH):
    """Query, key, value, and the output's gradient."""
    source = torch.Generator().manual_seed(1)
    shapes = ((HEADS, DIM), (groups, DIM), (groups, value_dim), (HEADS * value_dim,))
    return [torch.randn(length, batch, *shape, generator=source) for shape in shapes]


def _hidden(starts=([0],), window=LENGTH):
    at = torch.arange(LENGTH)
    ids = torch.stack([torch.bucketize(at, torch.tensor(one), right=True) for one in starts])
    return ~(ids[:, None, :, None] == ids[:, None, None, :]).tril().triu(1 - window)


def _oracle(q, k, v, hidden, scale, sinks=None):
    q, k, v = (x.double().repeat_interleave(HEADS // x.shape[2], 2) for x in (q, k, v))
    weights = (torch.einsum("qbhd,kbhd->bhqk", q, k) * scale).exp() * ~hidden
    total = weights.sum(3, keepdim=True) + (0 if sinks is None else sinks.exp()[:, None, None])
    return torch.einsum("bhqk,kbhd->qbhd", weights / total, v).flatten(2).float()


def _with_gradients(attend, tensors, module):
    *leaves, gradient = (x.clone().requires_grad_() for x in tensors)
    out = attend(*leaves)
    return [out.detach(), *torch.autograd.grad(out, [*leaves, *module.parameters()], gradient)]


def _packed(starts):
    bounds = torch.tensor([*starts, LENGTH], dtype=torch.int32)
    return PackedSeqParams("thd", cu_seqlens_q=bounds, cu_seqlens_kv=bounds)


def beside_the_oracle(
    mask=None, window=LENGTH, scale=DIM**-0.5, value_dim=DIM, stock=True, **fields
):
    """Outputs and gradients: ours, the oracle's, and with `stock` those of Megatron's module.

    Under context parallelism, of this rank's tokens.
    """
    module, packed = _build(**fields), mask == "packed"
    tensors = _inputs(1 if packed else 2, module.config.num_query_groups, value_dim)
    random = torch.rand(2, 1, LENGTH, LENGTH, generator=torch.Generator().manual_seed(2)) < 0.5
    padding = (torch.arange(LENGTH) % torch.tensor([[5], [7]]) == 3)[:, None, None]
    given = {
        "causal": _hidden(),
        "documents": _hidden(STARTS),
        "random": random & ~torch.eye(LENGTH, dtype=torch.bool),
        "padding": padding,
    }.get(mask)
    hidden = _hidden(STARTS[:1] if packed else ([0],), window)
    if mask == "random" or fields.get("mask_type") == "padding":
        hidden = given
    elif given is not None:
        hidden = hidden | given
    sinks = module.softmax_offset
    expected = _with_gradients(lambda *x: _oracle(*x, hidden, scale, sinks), tensors, module)
    if (ranks := module.config.context_parallel_size) > 1:
        starts = STARTS[0] if packed else [0]
        chunks = [part.chunk(2 * ranks) for part in torch.arange(LENGTH).tensor_split(starts[1:])]
        rank = dist.get_rank()
        own = torch.cat([part[at] for part in chunks for at in (rank, -1 - rank)])
        tensors, expected = ([x[own] for x in some] for some in (tensors, expected))
        given = None if given is None else given[:, :, own]

    def attend(*x):
        if not packed:
            return module(*x, given)
        flat = (one[:, 0] for one in x)
        return module(*flat, None, packed_seq_params=_packed(STARTS[0]))[:, None]

    with mock.patch.object(dense, "_WINDOW_QUERIES", 7):
        results = [_with_gradients(attend, tensors, module), expected]
    if stock:
        module = _build(DotProductAttention, **fields)
        results.append(_with_gradients(attend, tensors, module))
    return results


def with_dropout(**fields):
    """Of our module and of Megatron's: two outputs, and the next number of each random stream."""
    results = []
    for kind in (DenseCoreAttention, DotProductAttention):
        module = _build(kind, attention_dropout=0.3, **fields)
        outputs = [module(*_inputs()[:3], None) for _ in range(2)]
        with tensor_parallel.get_cuda_rng_tracker().fork():
            forked = torch.rand(1)
        results.append([*outputs, forked, torch.rand(1)])
    return results


def bytes_kept(length):
    """For backward, with narrow values: of a causal sequence, masked documents and packed ones."""
    module, kept = _build(num_query_groups=2), []
    q, k, v, _ = (x.requires_grad_() for x in _inputs(1, 2, 4, length))
    ids = torch.arange(length) >= length // 3
    bounds = torch.tensor([0, length // 3, length])
    for mask, packed in (
        (None, None),
        (~(ids[:, None] == ids).tril()[None, None], None),
        (None, PackedSeqParams("thd", cu_seqlens_q=bounds, cu_seqlens_kv=bounds)),
    ):
        saved = []
        with torch.autograd.graph.saved_tensors_hooks(lambda x, s=saved: s.append(x), id):
            module(q, k, v, mask, packed_seq_params=packed)
        kept.append(measuring.bytes_of(saved))
    return kept


def after_changing_the_mask():
    module, mask, (q, k, v, _) = _build(), _hidden(STARTS), _inputs()
    module(q, k, v, mask)
    mask.copy_(_hidden())
    return module(q, k, v, mask), _oracle(q, k, v, mask, DIM**-0.5)


def refusals():
    q, k, v, _ = _inputs(1)
    calls = {
        "qk_clip": lambda: _build(qk_clip=True),
        "window_size": lambda: _build(window_size=(4, 4)),
        "attention_bias": lambda: _build()(q, k, v, None, attention_bias=q),
        "cu_seqlens must rise": lambda: _build()(q, k, v, None, None, None, _packed([0, 9, 4])),
        "columns for 24 keys": lambda: _build()(q, k, v, _hidden()[..., :5]),
    }
    found = dict.fromkeys(calls, "")
    for name, call in calls.items():
        try:
            call()
        except ValueError as error:
            found[name] = str(error)
    return found


def _layers(run):
    return [one for one in run.model.modules() if isinstance(one, TransformerLayer)]


def slots(flags):
    return {type(one.self_attention.core_attention).__name__ for one in _layers(cases.start(flags))}


def decoded_and_whole(flags):
    """A layer's outputs from Megatron's KV cache, several tokens at a time, and in one pass."""
    layer = _layers(cases.start(flags))[0].eval().requires_grad_(False)
    x, context = torch.randn(16, 2, layer.config.hidden_size), StaticInferenceContext(2, 16)
    outputs = []
    for part in x.split([9, 1, 5, 1]):
        outputs.append(layer(part, None, inference_context=context)[0])
        context.sequence_len_offset += len(part)
    return torch.cat(outputs), layer(x, None)[0]


class _FusedAdam(torch.optim.Optimizer):
    """AdamW with the state of TE's: a whole-number step in each group, and only two moments."""

    def __init__(self, params, adam_w_mode, **defaults):
        super().__init__(params, defaults)

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            step = group["step"] = group.get("step", 0) + 1
            assert isinstance(step, int)
            for weight in group["params"]:
                if not (state := self.state[weight]):
                    state |= {name: torch.zeros_like(weight) for name in ("exp_avg", "exp_avg_sq")}
                assert len(state) == 2, [*state]
                first, second = group["betas"]
                mean = state["exp_avg"].lerp_(weight.grad, 1 - first) / (1 - first**step)
                square = state["exp_avg_sq"].lerp_(weight.grad**2, 1 - second) / (1 - second**step)
                change = mean / (square.sqrt() + group["eps"]) + group["weight_decay"] * weight
                weight -= group["lr"] * change


def _name_as_te_does(layer):
    """TE's specs have no key maps for norms. It fuses each into the linear layer that follows."""
    fused = {} if layer.is_moe_layer else {"pre_mlp_layernorm.": "mlp.linear_fc1.layer_norm_"}
    if layer.config.multi_latent_attention:
        for name in ("q", "kv"):
            linear = f"self_attention.linear_{name}_up_proj.layer_norm_"
            fused[f"self_attention.{name}_layernorm."] = linear
    else:
        fused["input_layernorm."] = "self_attention.linear_qkv.layer_norm_"
    layer.submodules_config.sharded_state_dict_keys_map = fused


class _NormWithExtraState(torch.nn.RMSNorm):
    def get_extra_state(self):
        return torch.empty(0, dtype=torch.uint8)

    def set_extra_state(self, state):
        pass


@contextlib.contextmanager
def _as_with_te(fused_adam=True):
    def build(*arguments, stock=setup.build_gpt, **options):
        model = stock(*arguments, **options)
        for module in model.modules():
            if isinstance(module, TransformerLayer):
                _name_as_te_does(module)
            elif isinstance(module, torch.nn.RMSNorm):
                module.__class__ = _NormWithExtraState
        return model

    adam = mock.patch.multiple(optimizer, Adam=_FusedAdam, USING_PYTORCH_OPTIMIZER=False)
    chosen = adam if fused_adam else contextlib.nullcontext()
    with mock.patch.object(setup, "build_gpt", build), chosen:
        yield


def as_with_te(function, *arguments, fused_adam=True, **options):
    """A function of `megatron_cases`, on models and optimizers that save and load as TE's do."""
    with _as_with_te(fused_adam):
        return getattr(cases, function)(*arguments, **options)


def buckets_of_te(flags, folder):
    """The refusal when the first model that `pass_buckets` builds has TE's names."""
    starts = iter([lambda *x, start=cases.start: _started_as_te(start, *x), cases.start])
    with mock.patch.object(cases, "start", lambda *x: next(starts)(*x)):
        return cases.pass_buckets(flags, flags, folder)


def _started_as_te(start, flags):
    with _as_with_te(fused_adam=False):
        return start(flags)
