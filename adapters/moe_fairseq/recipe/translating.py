"""A trained translation model: single sentences, and its translations of the held-out ones."""

import copy
import functools
import itertools
import shlex
import subprocess
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from fairseq import utils
from fairseq.dataclass.configs import GenerationConfig

from moe_fairseq.data.held_out import SENTENCES
from moe_fairseq.generation import multilingual
from moe_fairseq.recipe.train_command import BEAM
from moe_fairseq.recipe.trained import build_trained
from moe_layers.options import ConfigError
from moe_recipes.hosts import Scored, Translator, word_for, words
from moe_recipes.run.launch import environment


def open_translator(checkpoint: Path, data: Path) -> Translator:
    """`Host.open_translator`: `data` is the folder with the dictionaries and the `valid` set."""
    task, model = _open(checkpoint, data, "translation")
    return Translator(
        task.source_dictionary.symbols,
        task.target_dictionary.symbols,
        functools.partial(_translate, task, model),
        functools.partial(_score, task, model, checkpoint, data),
    )


def open_translators(checkpoint: Path, data: Path) -> dict[str, Translator]:
    """`Host.open_translators`. All pairs run in this process, which loads the model once."""
    task, model = _open(checkpoint, data, multilingual.NAME)
    symbols = task.target_dictionary.symbols

    def task_of(source: str, target: str) -> Any:
        """As fairseq-generate would set it up for this pair."""
        args = copy.copy(task.args)
        args.source_lang, args.target_lang = source, target
        return type(task)(
            args, task.langs, dict.fromkeys(task.langs, task.target_dictionary), False
        )

    def translator(source: str, target: str) -> Translator:
        return Translator(
            symbols,
            symbols,
            lambda tokens: _translate(task_of(source, target), model, tokens),
            lambda _: _score_here(task_of(source, target), model),
        )

    return {"-".join(pair): translator(*pair) for pair in itertools.permutations(task.langs, 2)}


def _open(checkpoint: Path, data: Path, task_name: str) -> tuple[Any, Any]:
    task, model = build_trained(checkpoint, data, task_name)
    return task, model.float().to("cuda" if torch.cuda.is_available() else "cpu").eval()


def _on_device(sample: Any) -> Any:
    return utils.move_to_cuda(sample) if torch.cuda.is_available() else sample


def _search(task: Any, model: Any, sample: Any) -> list[list[int]]:
    settings = GenerationConfig(beam=BEAM, max_len_b=model.max_positions()[1])
    beams = task.inference_step(task.build_generator([model], settings), [model], sample)
    return [beam[0]["tokens"][:-1].tolist() for beam in beams]


def _translate(task: Any, model: Any, tokens: list[int]) -> list[int]:
    sentence = torch.tensor([*tokens, task.source_dictionary.eos()])
    dataset = task.build_dataset_for_inference([sentence], [len(sentence)])  # it adds any tag
    if (excess := len(dataset[0]["source"]) - model.max_positions()[0]) > 0:
        raise ConfigError(f"--prompt has {len(tokens)} tokens: use at most {len(tokens) - excess}")
    return _search(task, model, _on_device(dataset.collater([dataset[0]])))[0]


def _held_out(task: Any, model: Any) -> Iterator[Any]:
    if "valid" not in task.datasets:
        task.load_dataset("valid")
    batches = task.get_batch_iterator(
        task.dataset("valid"), max_sentences=SENTENCES,
        max_positions=model.max_positions(), ignore_invalid_inputs=True,
    )  # fmt: skip
    return map(_on_device, batches.next_epoch_itr(shuffle=False))


@torch.no_grad()
def _loss(task: Any, model: Any) -> tuple[float, int]:
    loss, tokens, pad = 0.0, 0, task.target_dictionary.pad()
    for sample in _held_out(task, model):
        logits, targets = model(**sample["net_input"])[0].flatten(0, 1), sample["target"].flatten()
        loss += float(F.cross_entropy(logits, targets, ignore_index=pad, reduction="sum"))
        tokens += sample["ntokens"]
    return loss, tokens


def _score_here(task: Any, model: Any) -> Scored:
    found = {}
    for sample in _held_out(task, model):
        rows = sample["id"].tolist(), _search(task, model, sample), sample["target"]
        for number, tokens, target in zip(*rows, strict=True):
            found[number] = tokens, utils.strip_pad(target, task.target_dictionary.pad()).tolist()
    return Scored(*_loss(task, model), [found[number] for number in sorted(found)])


def _score(task: Any, model: Any, checkpoint: Path, data: Path, folder: Path) -> Scored:
    settings = {
        "--user-dir": Path(__file__).parents[1],
        "--path": checkpoint,
        "--gen-subset": "valid",
        "--beam": BEAM,
        "--max-len-b": model.max_positions()[1],
        "--max-target-positions": model.max_positions()[1],
        "--max-source-positions": model.max_positions()[0],
        "--batch-size": SENTENCES,
        "--num-workers": 0,
        "--skip-invalid-size-inputs-valid-test": True,
        "--results-path": folder,
    }
    command = ["fairseq-generate", word_for(data), *words(settings)]
    result = subprocess.run(command, env=environment(), capture_output=True, text=True, check=False)
    if result.returncode:
        raise ConfigError(f"`{shlex.join(command)}` failed:\n{result.stderr[-3000:].strip()}")
    found: dict[str, dict[str, list[int]]] = {"H": {}, "T": {}}
    with (folder / "generate-valid.txt").open(encoding="utf-8") as lines:
        for line in (line for line in lines if line[:2] in ("H-", "T-")):
            label, *_, symbols = line.rstrip("\n").split("\t")
            found[line[0]][label[2:]] = list(map(task.target_dictionary.index, symbols.split()))
    translations = [(found["H"][at], found["T"][at]) for at in sorted(found["H"], key=int)]
    return Scored(*_loss(task, model), translations)
