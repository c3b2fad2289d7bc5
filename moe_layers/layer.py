"""The layer: route, run the chosen experts, combine."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from moe_layers.checkpoint import stamp
from moe_layers.config import MoEConfig
from moe_layers.experts.init import Init, draw_seed, initialize
from moe_layers.experts.module import Experts
from moe_layers.kernels.select import FLOATS
from moe_layers.options import ConfigError
from moe_layers.precision import autocast_dtype, compute_dtype
from moe_layers.routing.losses import balance_loss, z_loss
from moe_layers.routing.route import Route
from moe_layers.routing.router import Router
from moe_layers.stats import MoEStats


@dataclass(frozen=True)
class MoEOutput:
    hidden: Tensor  # shaped like the input; zeros on padding
    aux_loss: Tensor  # the weighted sum of the two losses below: add it to your loss
    stats: MoEStats
    balance_loss: Tensor
    z_loss: Tensor
    route: Route


class MoE(nn.Module):
    """A Mixture-of-Experts feed-forward layer.

    `init` is an `Init`, or one function that fills any weight matrix in place.
    """

    def __init__(
        self,
        config: MoEConfig,
        groups: None = None,
        *,
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
        init: Init | Callable[[Tensor], Any] | None = None,
    ) -> None:
        super().__init__()
        if not isinstance(config, MoEConfig):
            raise ConfigError(f"config={config!r} is not allowed: use a MoEConfig")
        if groups is not None:
            raise ConfigError(f"groups={groups!r} is not allowed: use None, for one process")
        if dtype is not None and dtype not in FLOATS:
            raise ConfigError(f"dtype={dtype!r} is not allowed: use one of {FLOATS}")
        self.config = config
        self.router = Router(config, device=device, dtype=dtype)
        self.experts = Experts(config, device=device, dtype=dtype)
        self.reset_parameters(init)

    def reset_parameters(self, init: Init | Callable[[Tensor], Any] | None = None) -> None:
        """Draw all weights anew, as after `to_empty`."""
        initialize(self.router, self.experts, Init.of(init), draw_seed())

    def forward(self, x: Tensor, padding_mask: Tensor | None = None) -> MoEOutput:
        """`x` is [..., model_dim]; `padding_mask` is [...], and True on padding."""
        self._check_input(x, padding_mask)
        tokens = x.reshape(-1, self.config.model_dim).contiguous()
        route = self.router(tokens, None if padding_mask is None else padding_mask.reshape(-1))
        dtype = compute_dtype(x)
        hidden = self.experts(tokens, route.experts, route.scores, dtype)
        balance, z = balance_loss(route, route.demand), z_loss(route, route.demand)
        aux_loss = self.config.losses.balance * balance + self.config.losses.z * z
        stats = MoEStats(route, self.experts.backend(dtype))
        return MoEOutput(hidden.view(x.shape), aux_loss, stats, balance, z, route)

    def _check_input(self, x: Tensor, padding_mask: Tensor | None) -> None:
        weight, width = self.experts.w_in, self.config.model_dim
        if not isinstance(x, Tensor):
            raise TypeError(f"x is a {type(x).__name__}: pass a tensor of shape [..., {width}]")
        if x.dim() == 0 or x.shape[-1] != width:
            raise ValueError(
                f"x has shape {list(x.shape)}: its last dimension must be model_dim={width}"
            )
        if x.device != weight.device:
            raise ValueError(f"x is on {x.device}: move it to the layer's device, {weight.device}")
        mixable = autocast_dtype(x.device) is not None and {x.dtype, weight.dtype} <= {*FLOATS[:3]}
        if x.dtype != weight.dtype and not mixable:
            raise ValueError(
                f"x has dtype {x.dtype}: cast it to the layer's {weight.dtype}, or use autocast"
            )
        if padding_mask is None:
            return
        if not isinstance(padding_mask, Tensor) or padding_mask.dtype != torch.bool:
            found = getattr(padding_mask, "dtype", type(padding_mask).__name__)
            raise ValueError(f"padding_mask is {found}: pass a torch.bool tensor, True on padding")
        if padding_mask.shape != x.shape[:-1] or padding_mask.device != x.device:
            raise ValueError(
                f"padding_mask has shape {list(padding_mask.shape)} on {padding_mask.device}: "
                f"it must be {list(x.shape[:-1])} on {x.device}, like x without its last dimension"
            )

    @property
    def version_stamp(self) -> Tensor:
        """The format version and the config, as `state_dict` stores them."""
        return stamp.encode(self.config)

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, *args: Any) -> None:
        super()._save_to_state_dict(destination, prefix, *args)
        destination[prefix + stamp.KEY] = self.version_stamp

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        # Bare weights, which come from elsewhere, have no stamp to check.
        if prefix + stamp.KEY in state_dict:
            stamp.check(state_dict.pop(prefix + stamp.KEY), self.config, prefix.rstrip("."))
        super()._load_from_state_dict(state_dict, prefix, *args)

    def extra_repr(self) -> str:
        shown = ("model_dim", "hidden_dim", "num_experts", "top_k", "activation", "backend")
        return ", ".join(f"{name}={getattr(self.config, name)}" for name in shown)
