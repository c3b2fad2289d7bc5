"""The tokenizer that belongs to a checkpoint."""

import hashlib
import json
import tempfile
from pathlib import Path

from moe_layers.checkpoint.weights import Weights
from moe_layers.convert.formats.megatron import SOURCE_FILES
from moe_layers.convert.formats.transformers import files
from moe_layers.kernels.cache import cache_folder
from moe_recipes.data.prepared import describe
from moe_recipes.data.tokenizers import HuggingFace, SentencePiece, open_saved
from moe_recipes.run.resume import run_of


def tokenizer_of(checkpoint: Path, weights: Weights) -> str | None:
    """Return a value of `data.tokenizer`: that of the checkpoint's run, or the one that it carries.

    Args:
        checkpoint: its path.
        weights: its contents.
    """
    if run := run_of(checkpoint):
        if open_saved(run / "data"):
            return str(run / "data")
        if (made := describe(run / "data")).fingerprint and not made.binarized:
            return "bytes"
    if not files.TOKENIZERS & (carried := weights.settings.get(SOURCE_FILES, {})).keys():
        return None
    if files.holds_model(checkpoint):
        return str(checkpoint)
    digest = hashlib.sha256(json.dumps(carried, sort_keys=True).encode()).hexdigest()[:32]
    folder = cache_folder() / "tokenizers" / digest
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent) as draft:  # other nodes may be reading
        files.unpack(carried, Path(draft))
        for file in filter(Path.is_file, Path(draft).iterdir()):
            file.replace(folder / file.name)
    return str(folder)


def serving_files(checkpoint: Path) -> dict[str, bytes]:
    """Return, by name, the files with which transformers tokenizes as the checkpoint's run did.

    There are none outside a run, or for binarised data without a tokenizer.
    """
    if not (run := run_of(checkpoint)):
        return {}
    saved, made = open_saved(run / "data"), describe(run / "data")
    if isinstance(saved, HuggingFace):
        model, end = saved.files[saved.FILE], json.loads(saved.files[saved.CONFIG])["eos_token"]
        ends = [] if saved.end is None else [saved.end]
        end = saved.piece(ends[0]) if ends else end
    elif isinstance(saved, SentencePiece):
        ends = saved.between_documents
        return {"tokenizer.model": saved.files[saved.FILE]} | _configs(
            "SentencePieceBackend", saved.piece(ends[0]) if ends else None, ends
        )
    elif made.fingerprint and not made.binarized:
        model, ends = _of_bytes(), saved.between_documents if saved else [0]
        end = f"<0x{ends[0]:02X}>" if ends else None
    else:
        return {}
    return {HuggingFace.FILE: model} | _configs("PreTrainedTokenizerFast", end, ends)


def _configs(kind: str, end: str | None, ends: list[int]) -> dict[str, bytes]:
    contents = {
        HuggingFace.CONFIG: {"tokenizer_class": kind, "eos_token": end},
        files.GENERATION: {"eos_token_id": ends[0] if ends else None},
    }
    return {name: json.dumps(content, indent=2).encode() for name, content in contents.items()}


def _of_bytes() -> bytes:
    from tokenizers import Tokenizer, decoders, models

    vocabulary = {f"<0x{byte:02X}>": byte for byte in range(256)}
    tokenizer = Tokenizer(models.BPE(vocabulary, [], byte_fallback=True))
    tokenizer.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Fuse()])
    return str(tokenizer.to_str()).encode()
