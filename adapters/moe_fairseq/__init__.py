"""The fairseq plugin: `fairseq-train --user-dir moe_fairseq`."""

from moe_fairseq import compat

compat.install()  # for a checkout that was never installed, and so has no .pth file

from moe_fairseq.generation import multilingual, split_generate, token_numbers  # noqa: E402, F401
from moe_fairseq.model import architectures  # noqa: E402, F401
from moe_fairseq.model.twins import register_moe_model  # noqa: E402
from moe_fairseq.training import choose_trainer, schedules  # noqa: E402, F401
from moe_fairseq.training.criteria import (  # noqa: E402
    GateLossConfig,
    WithGateLoss,
    register_moe_criterion,
)

__all__ = ["GateLossConfig", "WithGateLoss", "register_moe_criterion", "register_moe_model"]
