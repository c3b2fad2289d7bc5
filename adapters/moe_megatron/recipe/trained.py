"""A trained language model from its checkpoint, as a function from tokens to logits."""

import dataclasses
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from megatron.core import ModelParallelConfig, dist_checkpointing
from megatron.core.inference.contexts import StaticInferenceContext
from megatron.core.transformer.transformer_config import MLATransformerConfig
from torch import Tensor, nn

from moe_layers import MoE
from moe_layers.convert.formats.megatron import ATTENTION_FLAGS, LAYERS, refuse_unknown_yarn
from moe_layers.options import ConfigError
from moe_layers.training.documents import documents_in
from moe_megatron.checkpoint import resuming, transformer_engine
from moe_megatron.checkpoint.sharded_state import LAYOUT_KEY
from moe_megatron.compat import hooks
from moe_megatron.config import fields
from moe_megatron.model.layer import FusedMoELayer
from moe_megatron.pretrain import arguments, setup
from moe_recipes.hosts import LanguageModel

# How a model was trained, not what it computes.
_OF_THE_RUN = re.compile(
    r"fus(ed|ion)|recompute|cuda_graph|offload|overlap|fp[48]|pipeline|persist|backend|_impl$"
    r"|^use_te|^account_for|^distribute_|^cp_|^init_model|^mtp_|routing_replay"
)


class _Logits(nn.Module):
    def __init__(self, model: Any, vocab_size: int, masked: bool, end: int | None) -> None:
        super().__init__()
        self.model, self._vocab_size, self._masked, self._end = model, vocab_size, masked, end

    def _documents_and_positions(self, tokens: Tensor) -> tuple[Tensor | None, Tensor]:
        if self._end is not None:
            return documents_in(tokens, self._end)
        return None, torch.arange(tokens.shape[1], device=tokens.device).expand_as(tokens)

    def forward(self, tokens: Tensor) -> Tensor:
        mask, positions = self._documents_and_positions(tokens)
        if mask is None and self._masked:
            mask = (positions[0, :, None] < positions[0])[None, None]
        logits: Tensor = self.model(tokens, positions, mask)
        return logits[..., : self._vocab_size]

    def decoder(self, length: int) -> Callable[[Tensor], Tensor]:
        """`LanguageModel.decoder`, on Megatron's static KV cache."""
        cache = StaticInferenceContext(1, length)

        def next_logits(tokens: Tensor) -> Tensor:
            seen = cache.sequence_len_offset
            documents, positions = self._documents_and_positions(tokens)
            logits: Tensor = self.model(
                tokens[:, seen:], positions[:, seen:], documents,
                inference_context=cache, runtime_gather_output=True,
            )  # fmt: skip
            cache.sequence_len_offset = tokens.shape[1]
            return logits[:, -1, : self._vocab_size]

        return next_logits


def _for_one_process(saved: dict[str, Any]) -> dict[str, Any]:
    of_ranks = {field.name for field in dataclasses.fields(ModelParallelConfig)} | fields.NO_EFFECT
    of_config = {field.name for field in dataclasses.fields(MLATransformerConfig)}
    return {
        name: value
        for name, value in saved.items()
        if isinstance(value, int | float | str | list | tuple)
        and (name in of_config or name in arguments.OF_THE_MODEL)
        and (name == "layernorm_epsilon" or not (name in of_ranks or _OF_THE_RUN.search(name)))
    }


def open_model(folder: Path, attention: dict[str, str], bf16: bool = False) -> LanguageModel:
    """`Host.open_model`.

    Args:
        folder: one checkpoint in the `torch_dist` format.
        attention: the flags of a sparse attention, if not those that the checkpoint records.
        bf16: whether the model is built in bf16, and not in fp32.
    """
    saved = resuming.open_checkpoint(folder)
    refuse_unknown_yarn(saved.settings)
    attention = attention or saved.settings.get(ATTENTION_FLAGS, {})
    settings = _for_one_process(saved.required_settings()) | {"bf16": bf16}
    args = arguments.of_model(settings, attention)
    if not attention and any(LAYOUT_KEY in key for key in saved.tensors):
        raise ConfigError(
            f"{folder} has a sparse attention (--sparse-attention), and does not record its flags: "
            "give its run's `out`, or resume it for a step with `python -m moe_megatron.pretrain`"
        )
    config = arguments.transformer_config(args)
    setup.start_ranks(config)
    configs = {
        int(prefix.split(".")[2]): own
        for prefix, own in saved.layers.items()
        if prefix.startswith(LAYERS)
    }
    config.hetereogenous_dist_checkpoint |= len({one.num_experts for one in configs.values()}) > 1
    model = setup.build_gpt(args, config)
    for layer in [module for module in model.modules() if isinstance(module, FusedMoELayer)]:
        if own := configs.get(layer.layer_number - 1):
            layer.moe = MoE(own, layer.moe.groups, dtype=config.params_dtype)
    model.to(config.params_dtype)  # torch's norms do not read the config
    wanted = model.sharded_state_dict(metadata={"dp_cp_group": model.pg_collection.dp_cp})
    loaded = dist_checkpointing.load({"model": wanted}, str(folder))
    transformer_engine.load_weights(model, loaded["model"])
    module = _Logits(model.cuda(), args.vocab_size, not attention, args.mask_documents_at).eval()
    longest = model.max_sequence_length
    if sparse := args.plugin_options.attention:
        longest = min(longest, sparse.max_seq_length)
    return LanguageModel(
        module,
        args.vocab_size,
        longest,
        lambda: hooks.traceable_model(model),
        decoder=module.decoder,
    )
