"""What the tests of context parallelism run on every rank."""

import functools

import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.utils.checkpoint import checkpoint

from moe_layers import Groups, Index, SparseAttention
from moe_layers.parallel.groups import rank_in, ranks_of, size_of

groups_of = functools.cache(Groups.create)


def attend(layout, causal, tensors, grad, options, backend="cpp", context=1, tensor=1):
    """This rank's output and gradients, each in its place among zeros of the whole shape."""
    groups = groups_of(1, tensor, context) if context > 1 else Groups()

    def own(name, whole):
        if not name.startswith("index"):
            whole = whole.chunk(tensor, -min(whole.dim(), 3))[rank_in(groups.tensor)]
        return whole if name == "sink_logits" else groups.context_share(whole, 2)

    inputs = {name: x.clone().requires_grad_() for name, x in tensors.items()}
    mine = {name: own(name, x) for name, x in inputs.items()}
    if "index_q" in mine:
        mine["index"] = Index(mine.pop("index_q"), mine.pop("index_k"), options.pop("pool"))
    attention = SparseAttention(layout, 4, 128, causal, softcap=4, backend=backend, groups=groups)
    kept = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: kept.append(x.shape) or x, lambda x: x):
        attention(**mine, **options)
    found = checkpoint(attention, **mine, **options, use_reentrant=False)
    out, loss, recall = found if "index" in mine else (found, 0, 0)
    ((out * own("grad", grad)).sum() + loss / context).backward()
    place = torch.zeros_like(grad, requires_grad=True)
    results = {"out": torch.autograd.grad(own("out", place), place, out.detach())[0]}
    for name, x in inputs.items():  # every tensor rank has an index's whole gradient
        results[name] = x.grad / (tensor if name.startswith("index") else 1)
    if "index" in mine:
        results |= {
            "loss": loss.detach() / (context * tensor),
            "recall": recall / (context * tensor),
        }
    return results, kept


def members(context, tensor=1, mesh=None):
    if mesh:
        named = init_device_mesh("cpu", (2, 2), mesh_dim_names=mesh)
        groups = Groups.from_mesh(named, expert="ep", context=context)
    else:
        groups = groups_of(2, tensor, context)
    share = groups.context_share(torch.arange(8), 0).tolist()
    return ranks_of(groups.context), groups.data_rank, groups.data_size, size_of(groups.data), share
