"""A small transformer under torch's and PEFT's wrappers, on one process or on each rank."""

import copy
import functools
import warnings

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed import fsdp
from torch.distributed._composable import replicate
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import (
    CheckpointImpl,
    checkpoint_wrapper,
)
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_state_dict,
    set_model_state_dict,
    set_optimizer_state_dict,
    set_state_dict,
)
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils import parametrize

from moe_layers import (
    Exchange,
    Groups,
    MoE,
    MoEConfig,
    Routing,
    Shared,
    SparseAttention,
    clip_grad_norm_,
    fully_shard,
    layouts,
    load_checkpoint,
    save_checkpoint,
    sync_gradients,
    upcycle,
    update_balance,
)
from moe_layers.checkpoint.model_state import plain_name
from moe_layers.parallel.dtensors import local_of, part_of
from moe_layers.parallel.shard import shard_of, split_tensors
from support.parallel_cases import groups_of

WIDTH, BATCHES = 6, 4
BF16 = fsdp.MixedPrecisionPolicy(torch.bfloat16, torch.float32)


@functools.cache
def mesh_of(shape, names):
    return init_device_mesh("cpu", shape, mesh_dim_names=names)


class Block(nn.Module):
    def __init__(self, groups, experts=4, width=WIDTH, hidden=10, chunks=1):
        super().__init__()
        self.norm, self.qkv = nn.LayerNorm(width), nn.Linear(width, 3 * width)
        self.attention = SparseAttention(layouts.BigBird(block=16), 1, 128, causal=True)
        routing = Routing(score="sigmoid", balancing_bias=True, balancing_rate=0.02)
        options = {"routing": routing, "shared": Shared(hidden_dim=3), "bias": True}
        config = MoEConfig(width, hidden, experts, exchange=Exchange(chunks=chunks), **options)
        self.moe = MoE(config, groups)

    def forward(self, x):
        x = x + self.attention(*self.qkv(self.norm(x))[:, None].chunk(3, -1))[:, 0]
        out = self.moe(x)
        return x + out.hidden, out.aux_loss


class Model(nn.Module):
    def __init__(self, groups, width=WIDTH, depth=1, **sizes):
        super().__init__()
        self.embed = nn.Embedding(11, width)
        self.blocks = nn.ModuleList(Block(groups, width=width, **sizes) for _ in range(depth))
        self.head = nn.Linear(width, 11)

    def forward(self, tokens):
        x, total = self.embed(tokens), 0
        for block in self.blocks:
            x, aux_loss = block(x)
            total = total + aux_loss
        return total + nn.functional.cross_entropy(self.head(x)[0, :-1].float(), tokens[0, 1:])


def each_block(wrap):
    def apply(model, groups):
        for number, block in enumerate(model.blocks):
            model.blocks[number] = wrap(block)
        return model

    return apply


def sharded(**options):
    def apply(model, groups):
        given = {name: make(model) if name in LATE else make for name, make in options.items()}
        for module in (*model.blocks, model):
            fully_shard(module, groups, **given)
        return model

    return apply


def torchs(experts):
    """As a user of torch alone would: the experts are ignored, or a unit over their replicas."""

    def apply(model, groups):
        ignored = {p for block in model.blocks for p in block.moe.experts.parameters()}
        for block in model.blocks if experts == "replicas" else ():
            fsdp.fully_shard(block.moe.experts, mesh=DeviceMesh.from_group(groups.replica, "cpu"))
        for module in (*model.blocks, model):
            fsdp.fully_shard(module, ignored_params=ignored if experts == "ignored" else None)
        return model

    return apply


class LowRank(nn.Module):
    def __init__(self, experts):
        super().__init__()
        source, own = torch.Generator().manual_seed(1), [*experts.shard.experts]
        shapes = (4, experts.w_in.shape[1], 2), (4, 2, WIDTH)
        self.a, self.b = (nn.Parameter(torch.randn(s, generator=source)[own] / 4) for s in shapes)

    def forward(self, weight):
        return weight + self.a @ self.b


class Masked(nn.Module):
    def __init__(self, weight):
        super().__init__()
        self.register_buffer("mask", weight.detach() > -0.1)

    def forward(self, weight):
        return weight * self.mask


def with_lora(block):
    parametrize.register_parametrization(block.moe.experts, "w_in", LowRank(block.moe.experts))
    return block


def with_masks(block):
    experts = block.moe.experts
    parametrize.register_parametrization(experts, "w_out", Masked(experts.w_out))
    return block


def with_peft(model, _):
    from peft import LoraConfig, inject_adapter_in_model

    targets = ["experts.w_in", "experts.w_out", "router.weight"]
    inject_adapter_in_model(LoraConfig(r=2, target_modules=[], target_parameters=targets), model)
    # The factors of one process, by the formulas with which PEFT reads them.
    source = torch.Generator().manual_seed(2)
    for name, weight in model.named_parameters():
        own = [*model.blocks[0].moe.experts.get_base_layer().shard.experts]
        if "experts" in name and "lora_A" in name:
            weight.data = torch.randn(4, 2, weight.shape[1], generator=source)[own].flatten(0, 1)
        elif "experts" in name and "lora_B" in name:
            weight.data = torch.randn(len(weight), 2, 4, generator=source)[..., own].flatten(1) / 20
        elif "lora" in name:
            weight.data = torch.randn(weight.shape, generator=source) / 5
    return model


LATE = ("mesh", "ignored_params")
WRAPPERS = {
    "checkpoint": each_block(checkpoint_wrapper),
    "reentrant": each_block(lambda block: checkpoint_wrapper(block, CheckpointImpl.REENTRANT)),
    "compile": each_block(lambda block: torch.compile(block, backend="eager")),
    "DDP": lambda model, _: DistributedDataParallel(model),
    "replicate": lambda model, _: replicate(model),
    "FSDP": sharded(),
    "FSDP, root alone": fully_shard,
    "FSDP, kept gathered": sharded(reshard_after_forward=False),
    "FSDP, regrouped": sharded(reshard_after_forward=2),
    "FSDP, offloaded": sharded(offload_policy=fsdp.CPUOffloadPolicy(pin_memory=False)),
    "FSDP, one ignored": sharded(ignored_params=lambda m: {m.blocks[0].moe.experts.w_out}),
    "HSDP": sharded(mesh=lambda _: mesh_of((2, 2), ("a", "b"))),
    "FSDP in bf16": sharded(mp_policy=BF16),
    "torch's FSDP": torchs("mixed"),
    "torch's FSDP, experts ignored": torchs("ignored"),
    "torch's FSDP, experts apart": torchs("replicas"),
    "FSDP1": lambda model, _: fsdp.FullyShardedDataParallel(model, device_id=torch.device("cpu")),
    "LoRA": each_block(with_lora),
    "masks": each_block(with_masks),
    "PEFT": with_peft,
}
CHANGE_THE_MODEL = ("LoRA", "masks", "PEFT")


def groups_for(layout):
    """A layout is (expert, tensor), or the sizes of a mesh by their names."""
    if not isinstance(layout, dict):
        return groups_of(*layout)
    mesh = mesh_of((*layout.values(),), (*layout,))
    return Groups.from_mesh(mesh, expert="ep", tensor="tp" if "tp" in layout else None)


def build(layout, wrappers, seed=0, foreach=None, adam=False, **sizes):
    groups = groups_for(layout)
    torch.manual_seed(seed)
    model = Model(groups, **sizes)
    for name in wrappers:
        model = WRAPPERS[name](model, groups)
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    if not adam:  # DTensor takes long to plan each of Adam's operations for each shape
        return model, groups, torch.optim.SGD(trained, lr=2, momentum=0.9, foreach=foreach)
    # A large eps, so that Adam hides no scale and magnifies no rounding.
    return model, groups, torch.optim.AdamW(trained, lr=0.3, eps=0.1, foreach=foreach)


def located(model, values, gather=False):
    """Each tensor's whole shape and this rank's pieces, or all that DTensor itself can `gather`."""
    found = {}
    split_tensors(model)
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        if (value := values(tensor)) is None:
            continue
        name, part = plain_name(name).removeprefix("module."), part_of(value, shard_of(tensor))
        if gather and isinstance(value, DTensor) and value.shape == part.whole_shape:
            found[name] = part.whole_shape, [((), value.full_tensor().detach().clone())]
        else:
            found[name] = (
                part.whole_shape,
                [(at, part.local[own].clone()) for own, at in part.pieces],
            )
    return found


def step(model, groups, optimizer, number, defer=None):
    """All layouts see the same batches. Returns the raw gradients and their norm.

    Unless `defer` is None, there are two microbatches, and it says whether FSDP reduces only once.
    """
    optimizer.zero_grad()
    source = torch.Generator().manual_seed(number)
    batches = torch.randint(11, (BATCHES, 1, 18), generator=source)
    own = batches.chunk(groups.data_size)[groups.data_rank]
    own = own if defer is None else torch.cat([own, own.flip(2)])
    # The wrappers and their names are under test here, and compiling is slow.
    with torch.compiler.set_stance("force_eager"):
        for count, tokens in enumerate(own, 1):
            if defer and dist.is_initialized():
                model.set_requires_gradient_sync(count == len(own))
            (model(tokens) / len(own)).backward()
        if isinstance(model, fsdp.FSDPModule):
            model.unshard()  # as a validation pass leaves the root
    sync_gradients(model, groups)
    gradients = located(model, lambda tensor: tensor.grad, gather=number == 0)
    norm = clip_grad_norm_(model, 0.05, groups)
    optimizer.step()
    update_balance(model, groups)
    return gradients, norm


def save_ours(root, model, optimizer):
    save_checkpoint(root, 1, model, optimizer)


def save_torchs(root, model, optimizer, save=dcp.save):
    return save(dict(enumerate_states(model, optimizer)), checkpoint_id=root)


def enumerate_states(model, optimizer, **options):
    states = get_state_dict(model, optimizer, options=StateDictOptions(**options))
    return zip(("model_state_dict", "optim_state_dict"), states, strict=True)


def load_torchs(root, model, optimizer, **options):
    dcp.load(state := dict(enumerate_states(model, optimizer, **options)), checkpoint_id=root)
    set_state_dict(model, optimizer, **state)


def save_whole(root, model, optimizer):
    state = dict(enumerate_states(model, optimizer, full_state_dict=True, cpu_offload=True))
    if not dist.is_initialized() or dist.get_rank() == 0:
        torch.save(state, root)


def load_whole(root, model, optimizer):
    first = not dist.is_initialized() or dist.get_rank() == 0
    state = torch.load(root) if first else {"model_state_dict": {}, "optim_state_dict": {}}
    options = StateDictOptions(full_state_dict=True, broadcast_from_rank0=dist.is_initialized())
    set_model_state_dict(model, state["model_state_dict"], options=options)
    set_optimizer_state_dict(model, optimizer, state["optim_state_dict"], options=options)


STORES = {
    "ours": (save_ours, load_checkpoint),
    "dcp": (save_torchs, load_torchs),
    "async": (
        lambda *what: save_torchs(*what, save=dcp.async_save).result(),
        lambda *what: load_torchs(*what, cpu_offload=True),
    ),
    "whole": (save_whole, load_whole),
}


def train(layout, wrappers, save=None, load=None, store="ours", defer=None, steps=1, **options):
    """Without `load`, the first steps; with it, the second. Returns the last one's results."""
    warnings.filterwarnings("ignore", "torch.distributed is disabled")
    model, groups, optimizer = build(layout, wrappers, seed=bool(load), **options)
    if load:
        for module in model.modules():
            if isinstance(module, SparseAttention):
                module.layout.zero_()
        STORES[store][1](load, model, optimizer)
    for number in range(bool(load), bool(load) + steps):
        gradients, norm = step(model, groups, optimizer, number, defer)
    if save:
        STORES[store][0](save, model, optimizer)
    return {"gradients": gradients, "norm": norm, "weights": located(model, lambda tensor: tensor)}


def refusal(function, *arguments, **options):
    try:
        globals()[function](*arguments, **options)
    except (ValueError, RuntimeError) as error:
        return str(error)
    return "nothing was refused"


def from_meta(layout, wrappers, seed, **sizes):
    groups = groups_for(layout)
    with torch.device("meta"):
        model = Model(groups, **sizes)
    for name in wrappers:
        WRAPPERS[name](model, groups)
    model.to_empty(device="cpu")
    torch.manual_seed(seed)
    for module in model.modules():
        if hasattr(module, "reset_parameters"):
            module.reset_parameters()
    weights = located(model, lambda tensor: tensor)
    return weights, step(model, groups, torch.optim.SGD(model.parameters()), 0)[1]


def layer_from_meta(layout):
    layer = MoE(
        MoEConfig(6, 10, 4, routing=Routing(score="cosine")), groups_of(*layout), device="meta"
    )
    if dist.is_initialized():
        fsdp.fully_shard(layer)
    torch.manual_seed(3)
    layer.to_empty(device="cpu").reset_parameters()
    return located(layer, lambda tensor: tensor)


def upcycled(layout):
    torch.manual_seed(0)
    layer = MoE(MoEConfig(6, 5, 4), groups := groups_of(*layout))
    if dist.is_initialized():
        fully_shard(layer, groups)
    return located(upcycle(layer, torch.randn(20, 6), torch.randn(6, 10)), lambda tensor: tensor)


def experts_alone_in_bf16(layout, ours, root_too):
    model, groups, _ = build(layout, [])
    for module in [block.moe.experts for block in model.blocks] + [model]:
        policy = {"mp_policy": BF16} if root_too or module is not model else {}
        fully_shard(module, groups, **policy) if ours else fsdp.fully_shard(module, **policy)
    return step(model, groups, torch.optim.SGD(model.parameters()), 0)[1]


def elements_held(layout, **sizes):
    model, groups, optimizer = build(layout, ["FSDP"] * dist.is_initialized(), **sizes)
    step(model, groups, optimizer, 0)
    moments = [one for state in optimizer.state.values() for one in state.values() if one.dim()]
    tensors = [*model.parameters(), *(weight.grad for weight in model.parameters()), *moments]
    return sum(local_of(tensor).numel() for tensor in tensors)


def through_dcp(layout, root, saves, copied=False):
    """With the model's own state dict, and no helper of torch's or ours."""
    model = build(layout, [], seed=not saves)[0]
    state = copy.deepcopy(model.state_dict()) if copied else model.state_dict()
    if saves:
        dcp.save(state, checkpoint_id=root)
    else:
        dcp.load(state, checkpoint_id=root)
        model.load_state_dict(state)
    return located(model, lambda tensor: tensor)


def save_pretrained(layout, root):
    from peft import LoraConfig, get_peft_model

    config = LoraConfig(target_modules=[], target_parameters=["experts.w_in", "experts.w_out"])
    get_peft_model(build(layout, [])[0], config).save_pretrained(root)


def save_pipeline_stages(root):
    mesh = mesh_of((2, 2), ("pp", "ep"))
    groups = Groups.from_mesh(mesh["ep"])
    stage = nn.ModuleDict({str(mesh.get_local_rank("pp")): MoE(MoEConfig(6, 4, 4), groups)})
    save_checkpoint(root, 1, stage)


def ranks_from_mesh(shape, names, part=None, ranks=None, **dims):
    ranks = torch.arange(4) if ranks is None else torch.tensor(ranks)
    mesh = DeviceMesh("cpu", ranks.view(shape), mesh_dim_names=names)
    groups = Groups.from_mesh(mesh[part] if part else mesh, **dims)
    kinds = ("world", "data", "expert", "tensor", "replica")
    return [dist.get_process_group_ranks(getattr(groups, kind)) for kind in kinds]


def shard_wrongly(mistake):
    model, groups, _ = build((2, 1), [])
    if mistake == "mesh":
        fully_shard(model, groups, mesh=DeviceMesh.from_group(groups.expert, "cpu"))
    fully_shard(model, Groups())


def create_graph(layout):
    model = build(layout, [])[0]
    torch.autograd.grad(model(torch.arange(9)[None]), model.embed.weight, create_graph=True)


def overflow_under_fsdp():
    """Whether GradScaler skips the step, if one rank's experts overflow."""
    model, groups, optimizer = build((2, 1), ["FSDP"])
    scaler, before = torch.amp.GradScaler("cpu"), local_of(model.head.weight).clone()
    scaler.scale(model(torch.arange(9)[None])).backward()
    if dist.get_rank() == 3:
        local_of(model.blocks[0].moe.experts.w_in.grad).fill_(torch.inf)
    sync_gradients(model, groups)
    scaler.step(optimizer)
    return torch.equal(local_of(model.head.weight), before)
