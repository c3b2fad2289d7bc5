"""Recipes' commands and fairseq-generate in this process, which may be one of several ranks."""

import os
import shlex
import sys
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist

from support import fairseq_runs  # isort: skip  (it patches fairseq)
from fairseq import checkpoint_utils, options, sequence_generator
from fairseq.dataclass import utils as config_utils
from fairseq_cli import generate as generate_cli

from moe_fairseq.generation.lockstep import in_lockstep
from moe_layers import Groups, MoE, MoEConfig

QUICK_CONFIG = mock.patch.object(config_utils, "compose", fairseq_runs._compose_changes)


def train(printed):
    """Runs a command that `--dry-run` printed."""
    words = shlex.split(printed.partition("fairseq-train ")[2])
    if dist.is_initialized():
        words += ["--distributed-rank", str(dist.get_rank())]
    with QUICK_CONFIG:
        args = options.parse_args_and_arch(options.get_training_parser(), words)
        cfg = config_utils.convert_namespace_to_omegaconf(args)
    vars(checkpoint_utils.save_checkpoint).pop("best", None)
    fairseq_runs.train_cli.main(cfg)


def generate(words, out, skipping=""):
    """Runs fairseq-generate. Returns its results, and what this rank held and did for them."""
    seen = {"searches": 0}
    search, load = (
        sequence_generator.SequenceGenerator.generate,
        checkpoint_utils.load_checkpoint_to_cpu,
    )

    def searching(self, models, *arguments, **more):
        seen["searches"] += 1
        seen["experts"] = len(models[0].decoder.layers[1].moe_layer.experts.w_in)
        return search(self, models, *arguments, **more)

    def loading(path, *arguments, **more):
        state = load(path, *arguments, **more)
        # A file that is read gives each tensor memory of its own; a mapped one keeps their places.
        saved = torch.load(path, weights_only=False, mmap=True)["model"]
        seen["mapped"] = _distances(state["model"]) == _distances(saved)
        return state

    with (
        QUICK_CONFIG,
        mock.patch.dict(os.environ, MOE_LAYERS_SKIP_PATCHES=skipping),
        mock.patch.object(sys, "argv", ["fairseq-generate", *words, "--results-path", str(out)]),
        mock.patch.object(sequence_generator.SequenceGenerator, "generate", searching),
        mock.patch.object(checkpoint_utils, "load_checkpoint_to_cpu", loading),
    ):
        generate_cli.cli_main()
    if dist.is_initialized():
        dist.barrier()
    return seen | {"results": results_in((Path(out) / "generate-valid.txt").read_text())}


def _distances(weights):
    places = [weights[key].data_ptr() for key in sorted(weights) if ".experts." in key]
    return [place - places[0] for place in places]


def results_in(output):
    """Each line of results without its score, and the scores."""
    rows = [line.split("\t") for line in output.splitlines() if line[:2] in ("H-", "D-", "T-")]
    summary = [line for line in output.splitlines() if line.startswith("Generate ")]
    texts = [(row[0], row[-1]) for row in rows]
    return texts + summary, [float(row[1]) for row in rows if len(row) == 3]


def call_unevenly(orders):
    """Each rank calls the layers in its own order. Returns the errors against whole layers."""
    config = MoEConfig(8, 12, 4, 2, bias=True)
    torch.manual_seed(0)
    whole = torch.nn.ModuleList(MoE(config) for _ in range(3)).eval()
    split = torch.nn.ModuleList(MoE(config, Groups.create(2)) for _ in range(3)).eval()
    split.load_state_dict(whole.state_dict())
    torch.manual_seed(dist.get_rank())
    with torch.no_grad(), in_lockstep(split):
        calls = [(at, torch.randn(5, 8)) for at in orders[dist.get_rank()]]
        errors = [(split[at](x).hidden - whole[at](x).hidden).abs().max() for at, x in calls]
    return [float(error) for error in errors]
