"""Tiny data sets, and fairseq's own entry points run in this process."""

import copy
import json
import random
from pathlib import Path
from unittest import mock

import moe_fairseq  # isort: skip  (it patches fairseq)
from fairseq import checkpoint_utils, options, tasks
from fairseq.data import Dictionary, indexed_dataset
from fairseq.dataclass import utils as config_utils
from fairseq_cli import train as train_cli
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra.core.override_parser.overrides_parser import OverridesParser

from support import own_fairseq_model  # noqa: F401

USER_DIR = Path(moe_fairseq.__file__).parent
COMMON = (
    f"--user-dir {USER_DIR} --cpu --optimizer adam --lr 0.003 --num-workers 0 --dropout 0 "
    "--required-batch-size-multiple 1 --batch-size 4 --log-format simple --no-epoch-checkpoints "
    "--decoder-layers 2 --decoder-embed-dim 16 --decoder-input-dim 16 --decoder-output-dim 16 "
    "--decoder-ffn-embed-dim 24 --decoder-attention-heads 2"
)
DENSE_LM = f"{COMMON} --task language_modeling --tokens-per-sample 16 --sample-break-mode eos"
DENSE_TRANSLATION = (
    f"{COMMON} --task translation -s src -t tgt --encoder-layers 2 --encoder-embed-dim 16 "
    "--encoder-ffn-embed-dim 24 --encoder-attention-heads 2"
).replace("--decoder-input-dim 16 ", "")
LM = (
    f"{DENSE_LM} --arch moe_transformer_lm --criterion moe_cross_entropy "
    "--moe-freq 1 --moe-expert-count 4"
)
TRANSLATION = (
    f"{DENSE_TRANSLATION} --arch moe_transformer --criterion moe_label_smoothed_cross_entropy "
    "--label-smoothing 0.1 --moe-freq 2 --moe-expert-count 4"
)
OWN = DENSE_LM.replace(COMMON, COMMON.partition(" --decoder-layers")[0]).replace(" --dropout 0", "")
OWN += " --arch own --criterion moe_cross_entropy"


def _parse_once(parser, *text, parse=OverridesParser.parse_rule, known={}):  # noqa: B006
    """Each run gives Hydra 400 overrides, nearly all the same as the last run's."""
    if text not in known:
        known[text] = parse(parser, *text)
    return copy.copy(known[text])


OverridesParser.parse_rule = _parse_once


def _compose_changes(name, overrides, *, compose=config_utils.compose, known={}, **options):  # noqa: B006
    """Composing takes longer than most runs here. So Hydra applies what differs from the first."""
    # An override without a dot chooses a whole group, such as the model.
    keys = tuple(key if "." in (key := one.partition("=")[0]) else one for one in overrides)
    if keys not in known:
        known[keys] = {*overrides}, compose(name, overrides=overrides, **options)
    first, composed = known[keys]
    changes = OverridesParser.create().parse_overrides([x for x in overrides if x not in first])
    ConfigLoaderImpl._apply_overrides_to_config(changes, composed := copy.deepcopy(composed))
    return composed


def sentences(count, seed):
    pick = random.Random(seed)
    return [" ".join(pick.choices("abcdefghijkl", k=pick.randint(2, 12))) for _ in range(count)]


def write_data(folder, count=90):
    """One folder serves both tasks. The translation of a sentence is its reverse."""
    dictionary = Dictionary()
    for word in "abcdefghijkl":
        dictionary.add_symbol(word)
    for name in ("dict.txt", "dict.src.txt", "dict.tgt.txt"):
        dictionary.save(str(folder / name))
    for split, lines in (("train", sentences(count, 0)), ("valid", sentences(10, 1))):
        for suffix, step in (("", 1), (".src-tgt.src", 1), (".src-tgt.tgt", -1)):
            builder = indexed_dataset.make_builder(f"{folder}/{split}{suffix}.bin", "mmap", 16)
            for line in lines:
                builder.add_item(dictionary.encode_line(line[::step], add_if_not_exist=False))
            builder.finalize(f"{folder}/{split}{suffix}.idx")
    return folder


def configure(data, flags, compose=_compose_changes):
    words = flags.split() if isinstance(flags, str) else flags
    args = options.parse_args_and_arch(options.get_training_parser(), [str(data), *words])
    with mock.patch.object(config_utils, "compose", compose):
        return config_utils.convert_namespace_to_omegaconf(args)


def build(data, flags):
    """The model, the criterion, and a batch of sentences of several lengths."""
    cfg = configure(data, flags)
    task = tasks.setup_task(cfg.task)
    task.load_dataset("train")
    batch = task.dataset("train").collater([task.dataset("train")[index] for index in range(5)])
    return task.build_model(cfg.model), task.build_criterion(cfg.criterion), batch


def train(data, flags, out, run=train_cli.main, metrics=True):
    """Returns the lines of the metrics file, which a stock architecture does not write."""
    vars(checkpoint_utils.save_checkpoint).pop("best", None)
    if not metrics:
        return run(configure(data, f"{flags} --save-dir {out}"))
    run(configure(data, f"{flags} --save-dir {out} --moe-metrics-file {out}/metrics.jsonl"))
    return [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]


def load(path, data):
    (model,), _, _ = checkpoint_utils.load_model_ensemble_and_task([str(path)], {"data": str(data)})
    return model.eval()
