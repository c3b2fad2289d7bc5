"""What the Megatron tests run inside their workers. Importing this patches Megatron."""

import argparse
import collections
import contextlib
import copy
import dataclasses
import functools
import io
import itertools
import os
import re
import resource
import shlex
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import torch
from torch.distributed.checkpoint import CheckpointException

from moe_layers.training.balance import not_counting
from moe_megatron import compat
from moe_recipes import cli
from support import measuring

compat.install()

from megatron import core  # noqa: E402
from megatron.core.dist_checkpointing.dict_utils import nested_values  # noqa: E402
from megatron.core.dist_checkpointing.mapping import apply_factories  # noqa: E402
from megatron.core.inference import contexts  # noqa: E402
from megatron.core.transformer.moe import moe_utils  # noqa: E402
from megatron.core.transformer.moe.router import TopKRouter  # noqa: E402
from megatron.core.transformer.multi_token_prediction import MTPLossLoggingHelper  # noqa: E402
from megatron.core.transformer.transformer_config import TransformerConfig  # noqa: E402

from moe_megatron.config.translate import layer_config  # noqa: E402
from moe_megatron.model.attention import sparse  # noqa: E402
from moe_megatron.pretrain import arguments, loop, setup  # noqa: E402
from moe_megatron.pretrain.loop import Run  # noqa: E402

# The worker reuses its groups (see ranks.py), so Megatron must not destroy them.
torch.distributed.destroy_process_group = lambda group=None: None

SPEC = "--spec moe_megatron layer_spec"


def start(flags, env=None, **fields):
    """`fields` are config values that no flag can give."""
    os.environ.update(env or {})
    _logged_losses()  # the last model may have had another depth
    sys.argv[1:] = flags.split()
    args = arguments.parse()
    vars(args).update(fields)
    return Run(args)


def train(flags, steps, save=False, **options):
    run = start(flags, **options)
    records = [run.train_step() for _ in range(steps)]
    if save:
        run.save()
    return records


def refusal(flags, **options):
    try:
        start(flags, **options)
    except ValueError as error:
        return str(error)
    return "nothing was refused"


def stacked(named):
    """Megatron's own tensors under our names, its experts stacked."""
    parts = {
        "fc1.weight": "w_in",
        "fc2.weight": "w_out",
        "fc1.bias": "in_proj.bias",
        "fc2.bias": "out_proj.bias",
    }
    found = {}
    for name, tensor in named.items():
        if expert := re.fullmatch(r"(.*\.mlp)\.experts\.local_experts\.\d+\.linear_(.*)", name):
            found.setdefault(f"{expert[1]}.moe.experts.{parts[expert[2]]}", []).append(tensor)
        elif shared := re.fullmatch(r"(.*\.mlp)\.shared_experts\.linear_(.*)", name):
            found[f"{shared[1]}.moe.shared.expert.{parts[shared[2]]}"] = [tensor]
        else:
            name = name.replace("shared_experts.gate_weight", "moe.shared.gate.weight")
            found[name.replace("mlp.router", "mlp.moe.router")] = tensor
    return {
        name: torch.stack(value) if isinstance(value, list) else value
        for name, value in found.items()
    }


def _logged_losses():
    """Takes what is in Megatron's tracker."""
    try:
        from megatron.core.transformer.moe.moe_logging import get_moe_metrics_tracker

        tracker = get_moe_metrics_tracker()._metrics
        values = {name: entry.values for name, entry in tracker.items()}
    except ImportError:
        tracker = moe_utils.get_moe_layer_wise_logging_tracker()
        values = {name: entry["values"] for name, entry in tracker.items()}
    tracker.clear()
    MTPLossLoggingHelper.tracker.clear()
    return values


def _record_routes(run, routes):
    """Of Megatron's own routers, by layer: the experts, and those that the balance loss counts.

    Both are [tokens, k], batch first. A dropped choice is the number of experts.
    """

    def record(name, router, inputs, outputs):
        def batch_first(per_token):
            return per_token.view(*inputs[0].shape[:2], -1).transpose(0, 1).flatten(0, 1)

        chosen, count = batch_first(outputs[1].bool()), router.config.num_moe_experts
        experts = torch.where(chosen, torch.arange(count), count).sort().values[:, : router.topk]
        with torch.no_grad():  # by Megatron's own scores, in which close logits may tie
            logits, score = router.gating(inputs[0]).flatten(0, 1), router.score_function
            marks, _ = moe_utils.compute_routing_scores_for_aux_loss(logits, router.topk, score)
        counted = batch_first(marks.int().view(*inputs[0].shape[:2], -1)).topk(router.topk).indices
        routes[name.removesuffix(".router")].append((experts, counted))

    for name, module in run.model.named_modules():
        if isinstance(module, TopKRouter):
            module.register_forward_hook(functools.partial(record, name))


def _replay_routes(layer, routes, rerouted):
    """`rerouted` gains, for each token, whether our router would have chosen otherwise."""

    def replay(moe, inputs, _):
        experts = routes[0][0]
        with torch.no_grad(), not_counting(moe):
            own = moe.router.forward(inputs[0].reshape(-1, moe.config.model_dim)).experts
        if torch.is_grad_enabled():  # once under recomputation
            rerouted.append((own.sort().values != experts).any(1))
        return inputs, {"experts": experts}

    def replay_counted(router, _, route):
        """Beside a bias or groups, the loss counts a top k of its own, which has its own ties."""
        _, counted = routes.popleft()
        if not router.is_steered:
            return route
        if torch.is_grad_enabled():
            rerouted[-1] |= (route.evidence.choices.sort().values != counted.sort().values).any(1)
        return route._replace(evidence=route.evidence._replace(choices=counted))

    layer.moe.register_forward_pre_hook(replay, with_kwargs=True)
    layer.router.register_forward_hook(replay_counted)


def beside_megatrons_own(flags, steps, **fields):
    """Of both layers from one start: first gradients and logged losses, then losses and biases.

    For the first, each layer routes by itself. During the steps, ours replays Megatron's routes.
    """
    results, start_weights = [], None
    routes, rerouted = collections.defaultdict(collections.deque), []
    for spec in ("", SPEC):
        run = start(f"{flags} {spec}", **fields)
        named = dict(run.model.named_parameters())
        if start_weights is None:
            for name, weight in named.items():
                if name.endswith("bias"):
                    weight.data.normal_(std=0.1)
            start_weights = stacked(
                {name: weight.detach().clone() for name, weight in named.items()}
            )
        else:
            assert named.keys() == start_weights.keys()
            for name, weight in named.items():
                weight.data.copy_(start_weights[name])
        run.optimizer.reload_model_params()
        run.backward()
        gradients = stacked({name: weight.main_grad.clone() for name, weight in named.items()})
        logged, run.step = _logged_losses(), 0
        if "z_loss" in logged:  # a log sums our ranks' shares, and averages Megatron's means
            group = core.parallel_state.get_tensor_and_context_parallel_group()
            torch.distributed.all_reduce(logged["z_loss"], group=group)
            logged["z_loss"] /= 1 if spec else group.size()
        _record_routes(run, routes)
        for name, layer in run.model.named_modules():
            if layer in run.moe_layers:
                _replay_routes(layer, routes[name], rerouted)
        losses = [run.train_step()["loss"] for _ in range(steps)]
        biases = [bias.clone() for name, bias in run.model.named_buffers() if "bias" in name]
        results.append(
            {"losses": losses, "gradients": gradients, "logged": logged, "biases": biases}
        )
    assert not any(routes.values()), "some routes were not replayed"
    results[1]["rerouted"] = torch.cat(rerouted or [torch.zeros(0)])
    return results


def describe(flags, **options):
    run = start(flags, **options)
    return {
        "configs": {layer.layer_number: layer.moe.config for layer in run.moe_layers},
        "weights": {name: weight.detach() for name, weight in run.model.named_parameters()},
    }


def read_once(flags):
    """What parsing changed in the environment, and a layer's config after a variable is set."""
    before = dict(os.environ)
    args = arguments.parse(flags.split())
    changed = dict(os.environ).items() ^ before.items()
    config = arguments.transformer_config(args)
    os.environ["MOE_MEGATRON_BACKEND"] = "torch"
    return changed, layer_config(config)


def as_a_stock_script_reads(flags, argv, env):
    """Two layers' configs from a config with no options of ours. The variables go in between."""
    config = arguments.transformer_config(arguments.parse(flags.split()))
    os.environ.update(env)
    sys.argv[1:] = argv.split()
    first = layer_config(config)
    for name in env:
        del os.environ[name]
    sys.argv[1:] = []
    return first, layer_config(config)


def bias_after_finalizing(flags):
    """As with virtual pipeline stages: the script's own function, on another chunk's config."""
    run, calls = start(flags), []
    run.config.finalize_model_grads_func = None
    run.backward()
    (other := copy.copy(run.config)).finalize_model_grads_func = calls.append
    other.finalize_model_grads_func([run.model])
    return calls == [[run.model]], run.moe_layers[0].router.balancing.bias


def lenient_load(saved_flags, flags):
    """As Megatron loads its non-distributed format."""
    state = start(saved_flags).model.module.state_dict()
    try:
        start(flags).model.module.load_state_dict(state, strict=False)
    except ValueError as error:
        return str(error)
    return "nothing was refused"


def with_padding(flags):
    """The layer's outputs and loads, with a mask and on the real tokens alone."""
    layer = start(flags).moe_layers[0]
    x, mask = torch.randn(5, 3, layer.config.hidden_size), torch.rand(3, 5) < 0.4
    padded, _ = layer(x, padding_mask=mask)
    padded_totals = layer.take_totals()
    real, _ = layer(x[~mask.T][:, None])
    return padded[mask.T], (padded[~mask.T], padded_totals), (real[:, 0], layer.take_totals())


def patch_names():
    return list(compat.PATCHES.patches)


def config_fields():
    """All fields, and those that the sources of Megatron's own MoE layer read."""
    names = {field.name for field in dataclasses.fields(TransformerConfig)}
    root = Path(core.__file__).parent
    files = [
        *root.glob("transformer/moe/*.py"),
        root / "transformer/mlp.py",
        root / "tensor_parallel/layers.py",
    ]
    source = "".join(file.read_text() for file in files)
    read = re.findall(r"""config(?:\.|,\s*['"])(\w+)""", source)
    return names, names & set(read)


def refusal_of_each(flags, names):
    """Gives each field a value other than its default, behind the back of Megatron's own checks."""
    messages = {}
    for name in names:
        config = arguments.transformer_config(arguments.parse(flags.split()))
        if hasattr(config, name):
            setattr(
                config, name, not value if isinstance(value := getattr(config, name), bool) else 7
            )
            try:
                messages[name] = f"accepted as {type(layer_config(config))}"
            except ValueError as error:
                messages[name] = str(error)
    return messages


def with_and_without_fusion(flags):
    """Of two steps each way: the reduced gradients. Fused, autograd's own must go unread."""
    results = []
    for fused in (True, False):
        run = start(f"{flags} {SPEC}")
        for layer in run.moe_layers:  # as the stock script's flag builds it
            config = copy.copy(layer.config)
            config.gradient_accumulation_fusion = fused
            built = type(layer)(config, layer.pg_collection).moe
            layer.moe.experts.host_accumulator = built.experts.host_accumulator
            layer.moe.shared.expert.host_accumulator = built.shared.expert.host_accumulator
        named = dict(run.model.named_parameters())
        matrices = [one for name, one in named.items() if name.endswith((".w_in", ".w_out"))]
        for weight in matrices if fused else ():
            weight.register_hook(lambda grad: torch.full_like(grad, torch.nan))
        for _ in range(2):
            run.backward()
        results.append({name: weight.main_grad.clone() for name, weight in named.items()})
    return results


def with_compiled_microbatches(flags):
    """The gradients of an eager step, and of one whose every other microbatch runs compiled."""
    run, results = start(f"{flags} {SPEC}"), []
    moe = run.moe_layers[0].moe
    compiled = torch.compile(moe.forward, backend="aot_eager", fullgraph=True)
    for ways in ([moe.forward], [moe.forward, compiled]):
        turns, run.step = itertools.cycle(ways), 0
        moe.forward = lambda *given, turns=turns, **named: next(turns)(*given, **named)
        run.backward()
        results.append({name: one.main_grad.clone() for name, one in moe.named_parameters()})
    return results


def on_layout(flags, steps, gradients=None, task_weight=1):
    """Trains; returns the records, and each weight by its key and place in a checkpoint."""
    run = start(f"{flags} {SPEC}" + (f" --gradients-dir {gradients}" if gradients else ""))
    if task_weight != 1:
        run.model.module.register_forward_hook(lambda _m, _i, losses: losses * task_weight)
    records = [run.train_step() for _ in range(steps)]
    metadata = {"dp_cp_group": run.chunks[0].dp_cp_group}
    state = {"chunks": [chunk.module.sharded_state_dict(metadata=metadata) for chunk in run.chunks]}
    apply_factories(state)
    shards = [shard for shard in nested_values(state) if torch.is_tensor(shard.data)]
    weights = {(shard.key, shard.global_offset): shard.data.detach().clone() for shard in shards}
    logs = {"logged": _logged_losses(), "exchange": run.describe_exchange()}
    return {"records": records, "weights": weights} | logs


def padded_losses(flags):
    """The router's gradient from its losses alone, on microbatches of 2 and 6 real tokens."""
    run = start(f"{flags} {SPEC}")
    layer, groups = run.moe_layers[0], run.moe_layers[0].pg_collection
    moe_utils.MoEAuxLossAutoScaler.main_loss_backward_scale = torch.tensor(1.0)
    source = torch.Generator().manual_seed(0)
    for real in (2, 6):
        x = torch.randn(8, 1, run.config.hidden_size, generator=source)
        hidden, _ = layer(
            x.chunk(groups.tp.size())[groups.tp.rank()], padding_mask=torch.arange(8)[None] >= real
        )
        (0 * hidden.sum()).backward()
    moe_utils.MoEAuxLossAutoScaler.main_loss_backward_scale = None
    torch.distributed.all_reduce(gradient := layer.router.weight.main_grad.clone(), group=groups.tp)
    return gradient


def attend_to_documents(flags):
    """The core attention on two documents: by Megatron's mask, packed, and one after the other."""
    from megatron.core.packed_seq_params import PackedSeqParams

    attention = start(flags).model.module.decoder.layers[0].self_attention.core_attention
    tensors, ids = torch.randn(3, 90, 1, 4, 4), torch.arange(90) >= 37
    mask = ~(ids[:, None] == ids).tril()[None, None]
    bounds = torch.tensor([0, 37, 90], dtype=torch.int32)
    packed = PackedSeqParams("thd", cu_seqlens_q=bounds, cu_seqlens_kv=bounds)
    apart = torch.cat([attention(*part, None) for part in tensors.split([37, 53], 1)])
    try:
        refused = attention(*tensors, mask.mT)
    except ValueError as error:
        refused = str(error)
    return (
        attention(*tensors, mask),
        attention(*tensors[:, :, 0], None, packed_seq_params=packed),
        apart,
        refused,
    )


def command(*words):
    """`moe-layers`, with its status and what it printed."""
    with contextlib.redirect_stdout(said := io.StringIO()), contextlib.redirect_stderr(said):
        return cli.main([str(word) for word in words]), said.getvalue()


def loss_of_next_step(flags):
    """The batch of the step after a checkpoint, and the loss that Megatron finds on it."""
    run = start(flags)
    batches = list(run.batches.of_step(run.step + 1))
    tokens, labels = (torch.cat([batch[key] for batch in batches]) for key in ("tokens", "labels"))
    return tokens, labels, run.train_step()["loss"]


def first_gradients(flags):
    (run := start(flags)).backward()
    return {name: weight.main_grad for name, weight in run.model.module.named_parameters()}


def save_with_args(flags, folder):
    """As the stock script saves: with its arguments, and without our settings."""
    run = start(flags)
    own = vars(run.args).items()
    args = {name: value for name, value in own if isinstance(value, int | float | str | list)}
    weights = run.model.module.sharded_state_dict(metadata={"dp_cp_group": run.model.dp_cp_group})
    folder.mkdir()
    core.dist_checkpointing.save(
        {"model": weights, "args": argparse.Namespace(**args)}, str(folder)
    )


def logits(flags, tokens):
    model, positions = start(flags).model.eval(), torch.arange(tokens.shape[1]).expand_as(tokens)
    return model(tokens, positions, None).detach()


def pass_buckets(saved_flags, flags, folder):
    """Save and load as the stock script does by default."""

    def state(run, loading):
        metadata = {"distrib_optim_sharding_type": "dp_reshardable"}
        metadata["dp_cp_group"] = run.model.dp_cp_group
        weights = {"model": run.model.module.sharded_state_dict(metadata=metadata)}
        moments = run.optimizer.sharded_state_dict(weights, is_loading=loading, metadata=metadata)
        return weights | {"optimizer": moments}

    (run := start(saved_flags)).train_step()
    core.dist_checkpointing.save(state(run, False), str(folder))
    try:
        core.dist_checkpointing.load(state(start(flags), True), str(folder))
    except (ValueError, CheckpointException) as error:
        return str(error)
    return "nothing was refused"


def run_printed(command):
    """A command that `--dry-run` printed, in this process."""
    _logged_losses()
    sys.argv[1:] = shlex.split(command)[3:]
    loop.main()


def measure(flags):
    """Of a step on this rank, in bytes. See `support.measuring`."""
    run = start(flags)
    figures = measuring.step(run.model, run.train_step, [layer.moe for layer in run.moe_layers])
    optimizers = getattr(run.optimizer, "chained_optimizers", [run.optimizer])
    tensors = [one for weight in run.model.parameters() for one in (weight, weight.main_grad)]
    for inner in (optimizer.optimizer for optimizer in optimizers):
        tensors += [one for weight, kept in inner.state.items() for one in (weight, *kept.values())]
    return figures | {"state": measuring.bytes_of(tensors)}


def save_without_room(flags, room, whole_script=False):
    """The error of a step and a save, when no file can grow beyond `room` bytes."""
    run, limits = start(flags), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
    try:
        with contextlib.redirect_stdout(io.StringIO()):
            if whole_script:
                loop.main(flags.split())
            run.train_step()
            run.save()
    except OSError as error:
        return str(error)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    return "it was saved"


def _biases(run):
    return torch.stack([layer.router.balancing.bias for layer in run.moe_layers])


def records_and_biases(flags, steps):
    run = start(flags, moe_grouped_gemm=True)  # Megatron recomputes moe_act only with it
    return [run.train_step() for _ in range(steps)], _biases(run)


def biases_with_a_frozen_layer(flags, how):
    """The first layer is frozen before Megatron wraps the model, as its scripts do it."""

    def build_frozen(*arguments, build=setup.build_gpt):
        model = build(*arguments)
        layer = model.decoder.layers[0].mlp
        if how == "requires_grad":
            layer.requires_grad_(False)
        for module in layer.modules() if how == "frozen_expert_bias" else ():
            if hasattr(module, how):
                module.frozen_expert_bias = True
        return model

    with mock.patch.object(setup, "build_gpt", build_frozen):
        return records_and_biases(flags, 2)[1]


def gradient_above_frozen_layers(flags):
    layer = start(flags).moe_layers[0]
    x = torch.randn(5, 2, layer.config.hidden_size)
    (layer(x)[0] * torch.ones(1, requires_grad=True)).sum().backward()
    moe_utils.MoEAuxLossAutoScaler.main_loss_backward_scale = None  # it has kept a default
    return layer.experts.w_in.main_grad


def attention_refusals(flags):
    """By case, the message or None."""
    tokens = torch.arange(8)[None]

    def refused(model, mask=None, **options):
        try:
            model(tokens, tokens, mask, **options)
        except ValueError as error:
            return str(error)

    model = start(flags).model.module.eval()
    found = {
        "padding first": refused(model, tokens[None, None] < 2),
        "padding last": refused(model, tokens[None, None] > 5),
    }
    # Its constructor allocates the KV cache on a GPU. The attention must refuse before it looks.
    dynamic = object.__new__(contexts.DynamicInferenceContext)
    layer, x = model.decoder.layers[0], torch.zeros(8, 1, model.config.hidden_size)
    for name, context in {
        "dynamic": dynamic,
        "flash_decode": contexts.StaticInferenceContext(1, 8),
    }.items():
        model.config.flash_decode = name == "flash_decode"
        found[name] = refused(lambda *_, c=context: layer(x, None, inference_context=c))
    stock = SimpleNamespace(get_args=lambda: SimpleNamespace(reset_attention_mask=True))
    with mock.patch.object(sparse, "stock_globals", lambda: stock):
        model = start(flags).model.module
    found["reset without a mask"] = refused(model)
    found["reset with a mask"] = refused(model, torch.ones(1, 1, 8, 8).bool().triu(1))
    return found
