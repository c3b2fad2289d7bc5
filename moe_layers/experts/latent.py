"""Latent MoE: the projections around the routed experts. Every rank holds all of them.

T tokens of width D, which is L in between.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from moe_layers.config import Latent, MoEConfig
from moe_layers.kernels.precision import at_least_fp32, no_autocast
from moe_layers.routing.route import without_padding


class _Projection(nn.Linear):
    def reset_parameters(self) -> None:
        """The layer draws the weights, so that they do not depend on the parallel layout."""


class _Norm(nn.Module):
    def __init__(self, options: Latent, **factory: Any) -> None:
        super().__init__()
        self.options, centers = options, options.norm == "layer"
        self.weight = nn.Parameter(torch.empty(options.dim, **factory))
        self.bias = nn.Parameter(torch.empty(options.dim, **factory)) if centers else None

    def reset(self) -> None:
        nn.init.constant_(self.weight, 0 if self.options.norm_zero_centered else 1)
        if self.bias is not None:
            nn.init.zeros_(self.bias)

    def forward(self, x: Tensor) -> Tensor:
        options, wide = self.options, x.to(at_least_fp32(x.dtype))
        scale = self.weight.to(wide.dtype) + int(options.norm_zero_centered)
        with no_autocast(x.device):
            if self.bias is None:
                return F.rms_norm(wide, [options.dim], scale, options.norm_eps).to(x.dtype)
            shift = self.bias.to(wide.dtype)
            return F.layer_norm(wide, [options.dim], scale, shift, options.norm_eps).to(x.dtype)


class LatentProjections(nn.Module):
    """Padding is cut out on both ways, so whatever it holds reaches no gradient and no output."""

    def __init__(self, config: MoEConfig, **factory: Any) -> None:
        super().__init__()
        latent = config.latent
        self.down = _Projection(config.model_dim, latent.dim, config.bias, **factory)
        self.norm = None if latent.norm == "none" else _Norm(latent, **factory)
        self.up = _Projection(latent.dim, config.model_dim, config.bias, **factory)

    def project_down(self, x: Tensor, padding: Tensor | None) -> Tensor:
        """[T, D] -> [T, L]"""
        narrow: Tensor = self.down(without_padding(x, padding))
        return narrow

    def project_up(self, x: Tensor, padding: Tensor | None) -> Tensor:
        """[T, L] -> [T, D]"""
        return without_padding(self.up(x if self.norm is None else self.norm(x)), padding)
