"""Tiny data and flags for the twins of fairseq's models, and their runs on one process or ranks."""

import random
import wave
from typing import NamedTuple
from unittest import mock

import numpy as np
import torch

import moe_fairseq  # noqa: F401  # isort: skip  (it patches fairseq)
from fairseq import checkpoint_utils, tasks
from fairseq.dataclass import utils as config_utils
from fairseq.tasks import FairseqTask

from support import fairseq_cases, fairseq_runs

RUN = (
    f"--user-dir {fairseq_runs.USER_DIR} --cpu --optimizer sgd --lr 0.05 --num-workers 0 "
    "--required-batch-size-multiple 1 --batch-size 4 --log-format simple --no-epoch-checkpoints "
    "--ddp-backend legacy_ddp"
)
ENCODER = (
    "--encoder-layers 2 --encoder-embed-dim 16 --encoder-ffn-embed-dim 24 "
    "--encoder-attention-heads 2 --dropout 0 --attention-dropout 0 --activation-dropout 0"
)
DECODER = (
    "--decoder-layers 2 --decoder-embed-dim 16 --decoder-ffn-embed-dim 24 "
    "--decoder-attention-heads 2"
)
OF_WAVES = (
    f"{ENCODER} --conv-feature-layers [(8,10,5)]+[(8,4,2)]*2 --conv-pos 4 --conv-pos-groups 2 "
    "--mask-length 2 --final-dim 8"
)
EXPERTS = "--moe-freq 2 --moe-expert-count 4"
FINE_TUNING = "--task sentence_prediction --num-classes 2 --init-token 0"


class Family(NamedTuple):
    folder: str
    task: str
    arch: str
    sizes: str
    criterion: str

    @property
    def dense(self):
        return f"{RUN} {self.task} --arch {self.arch} {self.sizes} --criterion {self.criterion}"

    @property
    def twin(self):
        """With no MoE layers yet."""
        return self._replace(arch=f"moe_{self.arch}", criterion=f"moe_{self.criterion}").dense


_MASKED = "--tokens-per-sample 16 --sample-break-mode eos --mask-prob 0.4"
# These noises come from numpy, which the task seeds for each sentence.
_NOISY = (
    "--tokens-per-sample 16 --sample-break-mode eos --rotate 1 --permute-sentences 0 "
    "--replace-length 1"
)
FAMILIES = {
    "roberta": Family("text", f"--task masked_lm {_MASKED}", "roberta_base", ENCODER, "masked_lm"),
    "xlmr": Family(
        "languages", f"--task multilingual_masked_lm {_MASKED}", "roberta_prenorm", ENCODER,
        "masked_lm",
    ),
    "bart": Family(
        "text", f"--task denoising {_NOISY}", "bart_base", f"{ENCODER} {DECODER}", "cross_entropy"
    ),
    "mbart": Family(
        "languages", f"--task multilingual_denoising --langs aa,bb --add-lang-token {_NOISY}",
        "mbart_base", f"{ENCODER} {DECODER}", "cross_entropy",
    ),
    "s2t": Family(
        "speech", "--task speech_to_text --train-subset train_s2t --valid-subset valid_s2t",
        "s2t_transformer_xs", f"{ENCODER} {DECODER} --conv-channels 8",
        "label_smoothed_cross_entropy --label-smoothing 0.1",
    ),
    "wav2vec2": Family(
        "speech", "--task audio_pretraining --enable-padding", "wav2vec2",
        f"{OF_WAVES} --num-negatives 4 --quantize-targets --latent-vars 4",
        "wav2vec --infonce --loss-weights [0.1,10]",
    ),
    "hubert": Family(
        "speech", "--task hubert_pretraining --labels ['km'] --label-rate 800 --pad-audio "
        "--max-sample-size 1000", "hubert", f"{OF_WAVES} --layer-norm-first",
        "hubert --loss-weights [10]",
    ),
}  # fmt: skip


def _link(source, folder, names):
    folder.mkdir(parents=True, exist_ok=True)
    for name in names:
        (folder / name).symlink_to(source / name)


def write_data(root):
    (text := root / "text").mkdir()
    fairseq_runs.write_data(text, count=16)
    files = [f"{split}.{kind}" for split in ("train", "valid") for kind in ("bin", "idx")]
    _link(text, root / "languages", ["dict.txt"])
    for folder in ("languages/aa", "languages/bb"):
        _link(text, root / folder, files)
    _link(text, root / "labelled/input0", ["dict.txt", *files])
    (labels := root / "labelled/label").mkdir()
    (labels / "dict.txt").write_text("a 1\nb 1\n")
    for split, count in (("train", 16), ("valid", 10)):
        builder = fairseq_runs.indexed_dataset.make_builder(f"{labels}/{split}.bin", "mmap", 6)
        for index in range(count):
            builder.add_item(torch.tensor([4 + index % 2, 2]))
        builder.finalize(f"{labels}/{split}.idx")
    _write_speech(root / "speech", text)
    return root


def _write_speech(folder, text):
    _link(text, folder, ["dict.txt"])
    for name in ("dict.km.txt", "dict.ltr.txt"):
        (folder / name).symlink_to(text / "dict.txt")
    (folder / "config.yaml").write_text("input_feat_per_channel: 5\nvocab_filename: dict.txt\n")
    draw, pick = np.random.default_rng(0), random.Random(0)
    for split, count in (("train", 16), ("valid", 4)):
        files = {".tsv": [folder], ".km": [], ".ltr": [], "_s2t.tsv": []}
        files["_s2t.tsv"].append("id\taudio\tn_frames\ttgt_text")
        for index, sentence in enumerate(fairseq_runs.sentences(count, 0)):
            name, frames = f"clip{index}_{split}", 30 + index
            with wave.open(str(folder / f"{name}.wav"), "wb") as file:
                file.setparams((1, 2, 16000, 0, "NONE", ""))
                file.writeframes(draw.integers(-9999, 9999, 20 * frames, np.int16).tobytes())
            np.save(folder / f"{name}.npy", draw.normal(size=(frames, 5)).astype(np.float32))
            files[".tsv"].append(f"{name}.wav\t{20 * frames}")
            files[".km"].append(" ".join(pick.choices("abcdef", k=frames)))
            files[".ltr"].append(sentence)
            files["_s2t.tsv"].append(f"{name}\t{folder}/{name}.npy\t{frames}\t{sentence}")
        for suffix, lines in files.items():
            (folder / f"{split}{suffix}").write_text("".join(f"{line}\n" for line in lines))


def _seed_by(sample):
    """wav2vec and HuBERT draw their masks from the process's own random streams."""
    torch.manual_seed(seed := int(sample["id" if "id" in sample else "target"].sum()))
    np.random.seed(seed)


def quick_configs():
    """A context in which opening a converted checkpoint composes its config as tests' runs do."""
    return mock.patch.object(config_utils, "compose", fairseq_runs._compose_changes)


def train(data, flags, out, **options):
    """`fairseq_cases.train`, with random draws that depend on the batch alone."""

    def step(task, sample, *arguments, plain=FairseqTask.train_step, **keywords):
        _seed_by(sample)
        return plain(task, sample, *arguments, **keywords)

    with mock.patch.object(FairseqTask, "train_step", step), quick_configs():
        # A reading thread would draw from the same streams.
        return fairseq_cases.train(data, f"{flags} --data-buffer-size 0", out, **options)


def build(data, flags):
    """The model, the criterion, and a batch that has padding."""
    cfg = fairseq_runs.configure(data, flags)
    task = tasks.setup_task(cfg.task)
    task.load_dataset(split := cfg.dataset.train_subset)
    batch = task.dataset(split).collater([task.dataset(split)[index] for index in range(5)])
    return task.build_model(cfg.model), task.build_criterion(cfg.criterion), batch


def load(path, **overrides):
    with quick_configs():
        return checkpoint_utils.load_model_ensemble_and_task([str(path)], overrides)[0][0]


def loss_of(model, criterion, batch):
    """The loss without the routers', and the whole log."""
    _seed_by(batch)
    _, _, log = criterion(model.eval(), batch)
    return float(log.get("inner_loss", log["loss"])), log
