"""A trained translation model: single sentences, and its score from `fairseq-generate`."""

import functools
import shlex
import subprocess
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from fairseq import utils
from fairseq.dataclass.configs import GenerationConfig

from moe_fairseq.recipe.trained import build_trained
from moe_layers.options import ConfigError
from moe_recipes.hosts import Scored, Translator, word_for, words
from moe_recipes.run.launch import environment

_BEAM, _BATCH = 4, 32


def open_translator(checkpoint: Path, data: Path) -> Translator:
    """`Host.open_translator`: `data` is the folder with the dictionaries and the `valid` set."""
    task, model = build_trained(checkpoint, data, "translation")
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model.float().to(device).eval()
    source, target = task.source_dictionary, task.target_dictionary
    longest = model.max_positions()

    def translate(tokens: list[int]) -> list[int]:
        if len(tokens) >= longest[0]:
            raise ConfigError(f"--prompt has {len(tokens)} tokens: use at most {longest[0] - 1}")
        batch = torch.tensor([[*tokens, source.eos()]], device=device)
        lengths = torch.tensor([batch.shape[1]], device=device)
        settings = GenerationConfig(beam=_BEAM, max_len_b=longest[1])
        sample = {"net_input": {"src_tokens": batch, "src_lengths": lengths}}
        best = task.inference_step(task.build_generator([model], settings), [model], sample)[0][0]
        return list(best["tokens"][:-1].tolist())

    score = functools.partial(_score, task, model, checkpoint, data)
    return Translator(source.symbols, target.symbols, translate, score)


@torch.no_grad()
def _loss(task: Any, model: Any) -> tuple[float, int]:
    task.load_dataset("valid")
    batches = task.get_batch_iterator(
        task.dataset("valid"), max_sentences=_BATCH,
        max_positions=model.max_positions(), ignore_invalid_inputs=True,
    )  # fmt: skip
    loss, tokens, pad = 0.0, 0, task.target_dictionary.pad()
    for sample in batches.next_epoch_itr(shuffle=False):
        sample = utils.move_to_cuda(sample) if torch.cuda.is_available() else sample
        logits, targets = model(**sample["net_input"])[0].flatten(0, 1), sample["target"].flatten()
        loss += float(F.cross_entropy(logits, targets, ignore_index=pad, reduction="sum"))
        tokens += sample["ntokens"]
    return loss, tokens


def _score(task: Any, model: Any, checkpoint: Path, data: Path, folder: Path) -> Scored:
    settings = {
        "--user-dir": Path(__file__).parents[1],
        "--path": checkpoint,
        "--gen-subset": "valid",
        "--beam": _BEAM,
        "--max-len-b": model.max_positions()[1],
        "--max-target-positions": model.max_positions()[1],
        "--max-source-positions": model.max_positions()[0],
        "--batch-size": _BATCH,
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
    translations = [(tokens, found["T"][number]) for number, tokens in found["H"].items()]
    return Scored(*_loss(task, model), translations)
