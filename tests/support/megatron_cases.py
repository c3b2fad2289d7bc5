"""What the Megatron tests run inside their workers. Importing this cures the whole process."""

import dataclasses
import os
import re
from pathlib import Path

import torch

from moe_megatron import compat

compat.install()

from megatron import core  # noqa: E402
from megatron.core.transformer.transformer_config import TransformerConfig  # noqa: E402

from moe_megatron.pretrain import arguments, saving  # noqa: E402
from moe_megatron.pretrain.loop import Run  # noqa: E402

SPEC = "--spec moe_megatron layer_spec"


def start(flags, env=None, **fields):
    """`fields` are config values that no flag can give."""
    os.environ.update(env or {})
    _logged_losses()  # the last model may have had another depth
    args = arguments.parse(flags.split())
    vars(args).update(fields)
    return Run(args)


def train(flags, steps, save=False, **options):
    run = start(flags, **options)
    records = [run.train_step() for _ in range(steps)]
    if save:
        saving.save(run.args.save, run.step, run.model, run.optimizer)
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
        else:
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
        tracker = core.transformer.moe.moe_utils.get_moe_layer_wise_logging_tracker()
        values = {name: entry["values"] for name, entry in tracker.items()}
    tracker.clear()
    return values


def beside_megatrons_own(flags, steps, **fields):
    """Losses, first gradients, logged losses and last weights of both layers, from one start."""
    results, start_weights = [], None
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
        losses = [run.train_step()["loss"] for _ in range(steps)]
        results.append({"losses": losses, "gradients": gradients, "logged": logged})
    return results


def describe(flags, **options):
    run = start(flags, **options)
    return {
        "configs": {layer.layer_number: layer.moe.config for layer in run.moe_layers},
        "weights": {name: weight.detach() for name, weight in run.model.named_parameters()},
    }


def with_padding(flags):
    """The layer's outputs and loads, with a mask and on the real tokens alone."""
    layer = start(flags).moe_layers[0]
    x, mask = torch.randn(5, 3, layer.config.hidden_size), torch.rand(3, 5) < 0.4
    padded, _ = layer(x, padding_mask=mask)
    padded_totals = layer.take_totals()
    real, _ = layer(x[~mask.T][:, None])
    return padded[mask.T], (padded[~mask.T], padded_totals), (real[:, 0], layer.take_totals())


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
    from moe_megatron.translate import layer_config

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
