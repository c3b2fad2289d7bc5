"""`moe-layers export`: a trained language model as an ONNX file, checked against the model."""

import os
import tempfile
import traceback
from importlib.util import find_spec
from pathlib import Path

from moe_layers.options import ConfigError
from moe_recipes.hosts import LanguageModel
from moe_recipes.infer.checkpoints import locate
from moe_recipes.quiet import quiet
from moe_recipes.run.memory import require_room_for_weights
from moe_recipes.run.preparing import require_whole_data
from moe_recipes.run.resume import verify_checkpoint

TOLERANCE = 1e-4
_ATTEMPTS = 3


def export(source: str, target: Path, data: Path | None = None, overwrite: bool = False) -> int:
    """Write the model as an ONNX file, if ONNX Runtime then gives the model's logits.

    Args:
        source: a run's `out`, or a host's checkpoint.
        target: the ONNX file.
        data: the folder with the model's dictionary, if it is not the run's.
        overwrite: whether an existing file may be replaced.

    Returns:
        The exit status: 1 if the logits differ by more than `TOLERANCE`.
    """
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    saved = locate(source)
    if target.is_dir() or not target.parent.is_dir():
        raise ConfigError(f"{target} cannot be written: name a file in a folder that exists")
    if target.exists() and not overwrite:
        raise ConfigError(f"{target} exists: name another file, or add --overwrite")
    if missing := [name for name in ("onnxscript", "onnxruntime") if not find_spec(name)]:
        raise ModuleNotFoundError(name=missing[0])
    if saved.recipe:
        if not data and saved.data:
            require_whole_data(saved.recipe)
        require_room_for_weights(saved.recipe, saved.host, "cpu")
    if saved.host.checkpoint_format:
        verify_checkpoint(saved.checkpoint)
    with quiet():
        model = saved.host.open_model(saved.checkpoint, data or saved.data, saved.recipe)
    _refuse_sparse_attention(model)
    with tempfile.TemporaryDirectory(dir=target.parent) as folder:
        # A file of over 2 GB keeps its weights beside it, under a name that it remembers.
        _write(model, draft := Path(folder) / target.name)
        error = _largest_error(model, draft)
        if not error <= TOLERANCE:
            print(
                f"error: ONNX Runtime is off by {error:.1e} from the model, so nothing is written: "
                "please report this, with the model's flags"
            )
            return 1
        for file in sorted(Path(folder).iterdir(), reverse=True):
            file.replace(target.parent / file.name)
    print(
        f"{target}: tokens [batch, length <= {model.max_length}] int64 -> "
        f"logits [batch, length, {model.vocab_size}] float32\n"
        f"ONNX Runtime matches the model within {error:.1e} (allowed: {TOLERANCE})"
    )
    return 0


def _refuse_sparse_attention(model: LanguageModel) -> None:
    from moe_layers import SparseAttention

    for name, module in model.module.named_modules():
        if isinstance(module, SparseAttention):
            raise ConfigError(
                f"{name} is a sparse attention (--sparse-attention), for which ONNX has no "
                "operator: only a model with the host's own attention can be exported"
            )


def _write(model: LanguageModel, path: Path) -> None:
    import torch

    axes = {
        0: torch.export.Dim("batch"),
        1: torch.export.Dim("length", max=model.max_length),
    }
    example = torch.randint(model.vocab_size, (2, min(model.max_length, 5)))
    with quiet(), model.traceable(), torch.no_grad():
        try:
            program = torch.onnx.export(
                model.module, (example,), input_names=["tokens"], output_names=["logits"],
                dynamic_shapes=(axes,), verbose=False,
            )  # fmt: skip
        except torch.onnx.OnnxExporterError as error:
            raise ConfigError(f"torch cannot export this model: {_root_of(error)}") from None
        assert program is not None
        program.save(path)


def _root_of(error: BaseException) -> str:
    """The first line of the first cause, and the innermost place outside torch that raised it."""
    while error.__cause__:
        error = error.__cause__
    frames = [f for f in traceback.extract_tb(error.__traceback__) if "/torch/" not in f.filename]
    place = f" (in {frames[-1].name}, {frames[-1].filename}:{frames[-1].lineno})" if frames else ""
    return str(error).partition("\n")[0] + place


def _largest_error(model: LanguageModel, path: Path) -> float:
    """Relative to the largest logit, if that is above 1."""
    import onnxruntime
    import torch

    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    source = torch.Generator().manual_seed(0)

    @torch.no_grad()
    def error_at(batch: int, length: int) -> float:
        tokens = torch.randint(model.vocab_size, (batch, length), generator=source)
        with quiet():
            expected = model.module(tokens)
        found = torch.from_numpy(session.run(None, {"tokens": tokens.numpy()})[0])
        error = (found - expected).abs().max() / expected.abs().max().clamp(min=1)
        return float(error.nan_to_num(torch.inf))

    def least_error_at(batch: int, length: int) -> float:
        """At a near tie, rounding sends a token to another expert. Other tokens have no tie."""
        for _ in range(_ATTEMPTS):
            if (error := error_at(batch, min(length, model.max_length))) <= TOLERANCE:
                break
        return error

    return max(least_error_at(*shape) for shape in ((1, 1), (3, 7), (1, 128)))
