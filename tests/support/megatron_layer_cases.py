"""What the tests of our layer's schedule, recompute, offloading and start run in their workers."""

import collections
import contextlib
import gc
import sys
import weakref
from types import SimpleNamespace
from unittest import mock

import torch

from support import megatron_cases as cases

# isort: split
from megatron.core.extensions import transformer_engine
from megatron.core.pipeline_parallel import fine_grained_activation_offload as offload
from megatron.core.pipeline_parallel.utils import ScheduleNode
from megatron.core.tensor_parallel import RowParallelLinear
from megatron.core.transformer.moe import upcycling_utils
from megatron.core.transformer.moe.router import TopKRouter

from moe_layers.routing.router import Router
from moe_megatron.pretrain import arguments, setup

if not hasattr(RowParallelLinear, "backward_dw"):  # in 0.16 only TE's layers delay anything
    RowParallelLinear.backward_dw = lambda _: None


def start(flags, unchecked=None, **fields):
    """`unchecked` fields are set after Megatron's validation, which wants bf16 or TE for them."""

    def config_of(args, checked=arguments.transformer_config):
        config = checked(args)
        vars(config).update(unchecked or {})
        return config

    with mock.patch.object(arguments, "transformer_config", config_of):
        return cases.start(flags, **fields)


def _routers(run, kind):
    return [module for module in run.model.modules() if isinstance(module, kind)]


def _record(routes, router, inputs, outputs):
    """Megatron's choices, batch first."""
    chosen = outputs[1].view(*inputs[0].shape[:2], -1).transpose(0, 1).flatten(0, 1)
    routes.append(chosen.int().topk(router.topk).indices)


def _replayer(routes):
    """A recomputed layer goes through the microbatches twice: without gradients, and with."""
    turns = {with_gradients: iter(routes) for with_gradients in (False, True)}
    return lambda router, inputs: (*inputs[:2], next(turns[torch.is_grad_enabled()]))


def _results(run, steps, before_steps):
    """The first gradients, with each router's own choices, and then the steps' losses."""
    run.optimizer.reload_model_params()
    run.backward()
    gradients = {name: one.main_grad.clone() for name, one in run.model.named_parameters()}
    logged, run.step = cases._logged_losses(), 0
    before_steps()
    records = [run.train_step() for _ in range(steps)]
    return {
        "gradients": cases.stacked(gradients),
        "logged": logged,
        "losses": [record["loss"] for record in records],
        "biases": [bias.clone() for name, bias in run.model.named_buffers() if "bias" in name],
    }


def beside_megatrons_own(flags, steps, *variants):
    """Megatron's layer in the plain schedule, then ours with each (flags, unchecked) variant.

    During the steps ours replays Megatron's routes, or rounding could tip a near tie.
    """
    run = start(f"{flags} --moe-token-dispatcher-type allgather")  # its all-to-all needs a GPU
    weights = cases.stacked({name: w.detach().clone() for name, w in run.model.named_parameters()})
    routes = [[] for _ in _routers(run, TopKRouter)]

    def record():
        for router, own in zip(_routers(run, TopKRouter), routes, strict=True):
            router.register_forward_hook(lambda *call, own=own: _record(own, *call))

    def replay():
        for router, own in zip(_routers(run, Router), routes, strict=True):
            router.register_forward_pre_hook(_replayer(own))

    results = [_results(run, steps, record)]
    for more, unchecked in variants:
        run = start(f"{flags} {cases.SPEC} {more}", unchecked)
        for name, weight in run.model.named_parameters():
            weight.data.copy_(weights[name])
        results.append(_results(run, steps, replay))
    return results


def gradients(flags, unchecked=None, fused=True):
    """The first step's. Unless `fused`, they reach `main_grad` through Megatron's hook."""
    run = start(f"{flags} {cases.SPEC}", unchecked)
    for module in () if fused else run.model.modules():
        vars(module).pop("host_accumulator", None)
    run.backward()
    return {name: weight.main_grad for name, weight in run.model.named_parameters()}


def places_of_work(flags, unchecked):
    """In which of the schedule's steps there was an all-to-all, or a weight's gradient changed."""
    run, places, inside = start(f"{flags} {cases.SPEC}", unchecked), collections.Counter(), []
    moe = run.moe_layers[0].moe
    watched = {"routed": moe.experts, "shared": moe.shared.expert}

    def state():
        return {
            f"{kind} {name}": getattr(experts, name).main_grad.clone()
            for kind, experts in watched.items()
            for name in ("w_in", "w_out")
        }

    def watching(owner, method):
        plain = getattr(owner, method)

        def watch(node, *tensors):
            inside.append(f"{node.name} {method.strip('_')}")
            before, result = state(), plain(node, *tensors)
            for name, after in state().items():
                places[name, inside[-1]] += not torch.equal(after, before[name])
            inside.pop()
            return result

        return mock.patch.object(owner, method, watch)

    def all_to_all(*tensors, plain=torch.distributed.all_to_all_single, **options):
        places["all-to-all", *inside] += 1
        return plain(*tensors, **options)

    run.backward()  # this imports the class of the layers' nodes
    (layer_node,) = (one for one in ScheduleNode.__subclasses__() if hasattr(one, "backward_dw"))
    with (
        watching(ScheduleNode, "_forward"),
        watching(ScheduleNode, "_backward"),
        watching(layer_node, "backward_dw"),
        mock.patch.object(torch.distributed, "all_to_all_single", all_to_all),
    ):
        run.backward()
    return dict(+places)


def ungathered_at_use(flags):
    """Our parameters whose own module was not called, where Megatron waits for their all-gather."""
    found = []
    for overlap in (False, True):
        run = start(f"{flags} {cases.SPEC}", {"overlap_moe_expert_parallel_comm": overlap})
        moe = run.moe_layers[0].moe
        waiting = {weight: name for name, weight in moe.named_parameters()}

        def gathered(module, _, waiting=waiting):
            for weight in module.parameters(recurse=False):
                waiting.pop(weight, None)

        for module in moe.modules():
            module.register_forward_pre_hook(gathered)
        run.backward()
        found += waiting.values()
    return found


def kept_for_backward(flags):
    """The widths of the matrices that one call of the layer keeps."""
    layer, kept = start(f"{flags} {cases.SPEC}").moe_layers[0], []
    x = torch.randn(7, 1, layer.config.hidden_size, requires_grad=True)
    with torch.autograd.graph.saved_tensors_hooks(lambda one: kept.append(one) or one, lambda x: x):
        layer(x)
    return {one.shape[1] for one in kept if one.dim() == 2}


def offloaded(flags, unchecked):
    """Through Megatron's own manager: the third step's gradients, and the tensors that left.

    Each is given as its width, and whether its memory was free when it came back. The manager needs
    TE only to set a switch, and in 0.21 it takes only CUDA tensors.
    """
    handler, gone, left = offload.ChunkOffloadHandler, {}, []

    def leave(self, tensor, *rest, plain=handler.offload, **options):
        state = plain(self, tensor, *rest, **options)
        gone[id(state[1])] = weakref.ref(tensor.untyped_storage())
        return state

    def come_back(self, state, *rest, plain=handler.reload, **options):
        gc.collect(0)
        left.append((state[1].shape[1], gone.pop(id(state[1]))() is None))
        return plain(self, state, *rest, **options)

    with contextlib.ExitStack() as stack:
        for owner, name, value in (
            (transformer_engine, "cpu_offload", SimpleNamespace()),
            (handler, "_can_manage_tensor_for_offload", staticmethod(torch.is_tensor)),
            (handler, "offload", leave),
            (handler, "reload", come_back),
        ):
            stack.enter_context(mock.patch.object(owner, name, value, create=True))
        stack.callback(offload.PipelineOffloadManager.reset_instance)
        run = start(f"{flags} {cases.SPEC}", unchecked)
        for _ in range(3):
            run.step = 0
            left.clear()
            run.backward()
    return {name: weight.main_grad for name, weight in run.model.named_parameters()}, left


def built_on_meta(flags):
    """By name, each tensor of a layer with its marks: built as usual, and on the meta device."""
    run, found = start(f"{flags} {cases.SPEC}"), []
    for on_meta in (False, True):
        run.config.init_model_with_meta_device = on_meta
        with torch.device("meta") if on_meta else contextlib.nullcontext():
            layer = type(run.moe_layers[0])(run.config, run.moe_layers[0].pg_collection)
        assert layer.router.weight.is_meta == on_meta
        layer._apply(lambda t: torch.full_like(t, 7, device="cpu") if t.is_meta else t)
        tensors = dict(layer.named_parameters()) | dict(layer.named_buffers())
        found.append(
            {
                name: (one.detach(), {k: v for k, v in vars(one).items() if isinstance(v, int)})
                for name, one in tensors.items()
            }
        )
    return found


def upcycled(flags, granularity):
    """The weights that Megatron's layer and ours get from one dense model and one router."""
    sys.argv[1:] = flags.split()
    args = arguments.parse()
    width, found, routers = args.moe_ffn_hidden_size * granularity, [], {}
    dense_flags = {"num_moe_experts": None, "moe_ffn_hidden_size": None, "ffn_hidden_size": width}
    for spec in ("", cases.SPEC):
        run = start(f"{flags} {spec}")
        model, args = run.model.module, run.args
        vars(args).update(dense_flags, expert_model_parallel_size=1)
        dense = setup.build_gpt(args, arguments.transformer_config(args))
        source = torch.Generator().manual_seed(0)
        for weight in dense.parameters():
            weight.data.normal_(generator=source)
        for name, weight in model.named_parameters():
            if ".router." in name:
                weight.data.copy_(routers.setdefault(name.replace(".moe.", "."), weight.clone()))
        upcycling_utils.load_and_upcycle_model(lambda: (0, 0), [model], [dense])
        found.append(cases.stacked({name: w.detach() for name, w in model.named_parameters()}))
    return found


def upcycling_refusal(flags):
    model = start(f"{flags} {cases.SPEC}").model.module
    try:
        upcycling_utils.upcycle_state_dict([model], [model])
    except ValueError as error:
        return str(error)
    return "nothing was refused"
