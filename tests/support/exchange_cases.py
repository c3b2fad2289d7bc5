"""What the ranks run to try the exchange between nodes."""

import copy
import functools
from unittest import mock

import torch
import torch.distributed as dist

from moe_layers import Groups
from support.oracle import layer_results, make_layer


@functools.cache
def groups_of(expert, tensor, sequence_parallel):
    groups = Groups.create(expert, tensor)
    if not sequence_parallel:
        return groups
    return Groups(
        world=groups.world, expert=groups.expert, tensor=groups.tensor,
        expert_and_tensor=dist.new_group(), host_averages_experts=True,
    )  # fmt: skip


def batch(config, number, tokens):
    """The tokens, their output's gradient, and the padding, which holds NaN."""
    source = torch.Generator().manual_seed(number)
    x, grad = torch.randn(2, tokens[number % len(tokens)], config.model_dim, generator=source)
    padding = torch.rand(len(x), generator=source) < 0.1
    return x.masked_fill(padding[:, None], torch.nan), grad, padding


def seeded_layer(config, groups=None):
    torch.manual_seed(0)
    return make_layer(config, groups)


def step(config, layout, tokens):
    """Two equal steps, the statistics, and each all-to-all of a step by its ranks in the world."""
    groups = groups_of(*layout)
    layer = seeded_layer(config, groups)
    x, grad, padding = batch(config, dist.get_rank() if layout[2] else groups.data_rank, tokens)
    first, messages, send = layer_results(layer, x, grad, padding), [], dist.all_to_all_single

    def sending(into, rows, received, sent, group, **options):
        by_rank = dict(zip(dist.get_process_group_ranks(group), sent, strict=True))
        messages.append((rows.shape[1], by_rank))
        return send(into, rows, received, sent, group, **options)

    outputs = []
    layer.register_forward_hook(lambda *call: outputs.append((call[2], len(messages))))
    with mock.patch.object(dist, "all_to_all_single", sending):
        second = layer_results(layer, x, grad, padding)
    ((out, in_forward),) = outputs
    return {
        "results": copy.deepcopy((first, second)),
        "scale": groups.expert_gradient_scale,
        "forward": messages[:in_forward],
        "backward": messages[in_forward:],
        "experts": out.route.experts,
        "bytes": (
            out.stats.bytes_within_nodes,
            out.stats.bytes_between_nodes,
            out.stats.bytes_sent,
        ),
    }
