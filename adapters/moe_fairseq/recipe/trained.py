"""A trained language model from its checkpoint, as a function from tokens to logits."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from fairseq import checkpoint_utils, tasks
from fairseq.models.transformer_lm import TransformerLanguageModel
from torch import Tensor, nn

from moe_fairseq.compat import hooks
from moe_layers.options import ConfigError
from moe_recipes.hosts import LanguageModel


class _Logits(nn.Module):
    def __init__(self, decoder: Any) -> None:
        super().__init__()
        self.decoder = decoder

    def forward(self, tokens: Tensor) -> Tensor:
        logits: Tensor = self.decoder(tokens)[0]
        return logits

    def with_cache(self, length: int) -> Callable[[Tensor], Tensor]:
        """`LanguageModel.decoder`. fairseq's incremental state takes one token at a time."""
        state: dict[str, Any] = {}
        seen = 0

        def next_logits(tokens: Tensor) -> Tensor:
            nonlocal seen
            while seen < tokens.shape[1]:
                seen += 1
                logits: Tensor = self.decoder(tokens[:, :seen], incremental_state=state)[0]
            return logits[:, -1]

        return next_logits


def build_trained(checkpoint: Path, data: Path | None, task_name: str) -> tuple[Any, Any]:
    """Return fairseq's task and model for a checkpoint, on the CPU.

    Args:
        checkpoint: a `.pt` file.
        data: the folder with its dictionaries. By default, the one that it was trained from.
        task_name: the `--task` that it must have.
    """
    try:
        state = checkpoint_utils.load_checkpoint_to_cpu(str(checkpoint))
        cfg = state["cfg"]
    except Exception as error:
        raise ConfigError(f"{checkpoint} is not a fairseq checkpoint: {error}") from None
    if cfg.task._name != task_name:
        raise ConfigError(
            f"--task {cfg.task._name} is not supported: use a model of --task {task_name}"
        )
    cfg.task.data = str(data or cfg.task.data)
    if not any(Path(cfg.task.data.split(":")[0]).glob("dict*.txt")):
        raise ConfigError(f"{cfg.task.data} has no dict.txt: give the model's folder with --data")
    if getattr(cfg.task, "fixed_dictionary", None):  # the run may have moved
        cfg.task.fixed_dictionary = str(Path(cfg.task.data) / "dict.txt")
    if getattr(cfg.task, "eval_bleu", False):
        cfg.task.eval_bleu = False
    task = tasks.setup_task(cfg.task)
    model = task.build_model(cfg.model)
    model.load_state_dict(state["model"], model_cfg=cfg.model)
    return task, model


def open_model(checkpoint: Path, data: Path | None) -> LanguageModel:
    """`Host.open_model`, with `build_trained`'s arguments."""
    task, model = build_trained(checkpoint, data, "language_modeling")
    if not isinstance(model, TransformerLanguageModel):
        raise ConfigError(f"{type(model).__name__} is not supported: use moe_transformer_lm")
    if model.decoder.adaptive_softmax is not None:
        raise ConfigError("--adaptive-softmax-cutoff is not supported: it gives no logits")
    decoder = model.decoder.float().eval()
    module = _Logits(decoder).eval()
    return LanguageModel(
        module,
        len(task.target_dictionary),
        decoder.max_positions(),
        lambda: hooks.traceable_decoder(decoder),
        task.target_dictionary.symbols,
        module.with_cache,
        [task.target_dictionary.eos()],
    )
