"""Workers' functions for Megatron's router replay and its forced load balancing."""

from support import megatron_cases as cases  # isort: skip

import torch
from megatron.core.transformer.moe import moe_utils
from megatron.core.transformer.moe.router_replay import RouterReplay, RouterReplayAction


def _both_layers(flags):
    """A run with Megatron's own layer, and then one with ours, from the same weights."""
    weights = None
    for spec in ("", cases.SPEC):
        RouterReplay.clear_global_router_replay_instances()
        if hasattr(moe_utils, "RandomSTEShared"):
            moe_utils.RandomSTEShared._cache.clear()
        run = cases.start(f"{flags} {spec}")
        named = dict(run.model.named_parameters())
        if weights is None:
            weights = cases.stacked({name: one.detach().clone() for name, one in named.items()})
        else:
            for name, weight in named.items():
                weight.data.copy_(weights[name])
        run.optimizer.reload_model_params()
        yield run
    RouterReplay.clear_global_router_replay_instances()


def _trained(run, steps):
    run.backward()
    named = run.model.named_parameters()
    found = {"gradients": cases.stacked({name: one.main_grad.clone() for name, one in named})}
    found["logged"], run.step = cases._logged_losses(), 0
    found["losses"] = [run.train_step()["loss"] for _ in range(steps)]
    return found | {"biases": [one for name, one in run.model.named_buffers() if "bias" in name]}


def trained(flags, steps):
    return [_trained(run, steps) for run in _both_layers(flags)]


def _replay_random_routes(run):
    """As a trainer of policies drives it, with other routes for each microbatch and layer."""
    source, config = torch.Generator().manual_seed(0), run.config
    shape = (config.num_layers, run.args.seq_length * run.args.micro_batch_size, -1)

    def before(*_):
        count = shape[0] * shape[1] * config.num_moe_experts
        ranking = torch.rand(count, generator=source).view(shape)
        RouterReplay.clear_global_indices()
        RouterReplay.set_replay_data([*ranking.topk(config.moe_router_topk).indices])
        RouterReplay.set_global_router_replay_action(RouterReplayAction.REPLAY_FORWARD)

    def after(*_):
        RouterReplay.set_global_router_replay_action(RouterReplayAction.REPLAY_BACKWARD)

    run.model.module.register_forward_pre_hook(before)
    run.model.module.register_forward_hook(after)


def trained_on_replayed_routes(flags, steps):
    results = []
    for run in _both_layers(flags):
        _replay_random_routes(run)
        found = _trained(run, steps)
        instances = RouterReplay.global_router_replay_instances
        results.append(found | {"left": [len(one.replay_backward_list) for one in instances]})
    return results


def recorded(flags):
    """Of a step's last microbatch, and of three tokens that are decoded."""
    results, tokens = [], torch.tensor([[5], [9], [70]])
    for run in _both_layers(flags):
        RouterReplay.set_global_router_replay_action(RouterReplayAction.RECORD)
        run.backward()
        found = RouterReplay.get_recorded_data()
        with torch.no_grad():
            run.model.module.eval()(tokens, 0 * tokens, None)
        results.append([one.sort().values for one in found + RouterReplay.get_recorded_data()])
    return results


def with_padding_and_wrong_data(flags):
    """What is recorded, the outputs on recording and on replay, and two errors."""
    RouterReplay.clear_global_router_replay_instances()
    layer = cases.start(f"{flags} {cases.SPEC}").moe_layers[0].eval()
    replay, errors = layer.router.router_replay, []
    x, mask = torch.randn(5, 3, layer.config.hidden_size), torch.rand(3, 5) < 0.4
    replay.set_router_replay_action(RouterReplayAction.RECORD)
    first, _ = layer(x, padding_mask=mask)
    replay.set_target_indices(choices := replay.get_recorded_indices())
    replay.set_router_replay_action(RouterReplayAction.REPLAY_BACKWARD)
    again, _ = layer(x, padding_mask=mask)
    for action in (RouterReplayAction.REPLAY_BACKWARD, RouterReplayAction.REPLAY_FORWARD):
        replay.set_router_replay_action(action)
        try:
            layer(x[1:])
        except ValueError as error:
            errors.append(str(error))
    RouterReplay.clear_global_router_replay_instances()
    return choices, (first.detach(), again.detach()), errors
