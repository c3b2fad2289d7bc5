"""The twins of fairseq's own models."""

from dataclasses import dataclass
from typing import Any

from fairseq import checkpoint_utils, models
from fairseq.file_io import PathManager
from fairseq.models.speech_to_text import S2TTransformerModel
from fairseq.models.transformer import TransformerModel
from fairseq.models.transformer_lm import TransformerLanguageModel, TransformerLanguageModelConfig
from fairseq.modules.checkpoint_activations import checkpoint_wrapper

from moe_fairseq.config import flags
from moe_fairseq.config.registering import unless_taken
from moe_fairseq.model.layers import MoEDecoderLayer, MoEEncoderLayer
from moe_fairseq.model.stacks import Stack, moe_layers_of
from moe_fairseq.model.twins import MoEModel, register_moe_model
from moe_layers import Groups, MoE, MoEConfig

__all__ = ["MoEModel", "moe_layers_of"]

MODELS = (
    "transformer_lm", "transformer", "roberta", "bart", "s2t_transformer", "wav2vec2",
    "wav2vec_ctc", "hubert", "hubert_ctc",
)  # fmt: skip


class _WithNewLayers(MoEModel):
    """Builds each MoE layer anew, so that a seed gives the weights that it gave in version 0.1."""

    @staticmethod
    def _add_moe(stack: Stack, index: int, config: MoEConfig, groups: Groups | None) -> None:
        owner, cfg, moe = stack.owner, stack.owner.cfg, MoE(config, groups)
        layer = (
            MoEEncoderLayer(cfg, moe, owner.return_fc)
            if stack.role == "encoder"
            else MoEDecoderLayer(cfg, moe, stack.layers[index].encoder_attn is None)
        )
        if cfg.checkpoint_activations:
            layer = checkpoint_wrapper(layer, offload_to_cpu=cfg.offload_activations)
        owner.layers[index] = layer


@dataclass
class MoELanguageModelConfig(flags.MoEFlags, TransformerLanguageModelConfig):
    """The flags of `transformer_lm`, and ours."""


@unless_taken(models.register_model("moe_transformer_lm", dataclass=MoELanguageModelConfig))
class MoELanguageModel(_WithNewLayers, TransformerLanguageModel):
    """`--arch moe_transformer_lm`: fairseq's `transformer_lm` with our layers."""


@unless_taken(models.register_model("moe_transformer"))
class MoETransformerModel(_WithNewLayers, TransformerModel):
    """`--arch moe_transformer`: fairseq's encoder-decoder `transformer` with our layers."""


@unless_taken(models.register_model("moe_s2t_transformer"))
class MoES2TTransformerModel(MoEModel, S2TTransformerModel):
    """`--arch moe_s2t_transformer`: fairseq's speech-to-text model with our layers."""

    @classmethod
    def build_model(cls, args: Any, task: Any) -> Any:
        """As any twin, but a pretrained encoder with our layers is loaded once they are built."""
        path = flags.read(args, "load_pretrained_encoder_from")
        exists = path and PathManager.exists(path)
        saved = checkpoint_utils.load_checkpoint_to_cpu(path)["model"] if exists else {}
        encoder = {key: one for key, one in saved.items() if key.startswith("encoder.")}
        if not any(".moe_layer." in key or ".sparse." in key for key in encoder):
            return super().build_model(args, task)
        args.load_pretrained_encoder_from = None
        try:
            model = super().build_model(args, task)
        finally:
            args.load_pretrained_encoder_from = path
        model.load_state_dict(model.decoder.state_dict(prefix="decoder.") | encoder)
        return model


for _model in MODELS:
    register_moe_model(_model)
