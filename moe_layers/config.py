"""Every option of the layer. Host flags and recipe keys are derived from these classes."""

from collections.abc import Iterator
from dataclasses import KW_ONLY, dataclass
from typing import Any

from moe_layers import presets
from moe_layers.options import (
    ConfigError,
    Option,
    Rule,
    by_path,
    option,
    options_of,
    unflatten,
    validate,
    value_at,
)

# Name -> (elementwise function, whether it gates a second projection).
ACTIVATIONS = {
    "swiglu": ("silu", True),
    "geglu": ("gelu", True),
    "gelu": ("gelu", False),
    "gelu_tanh": ("gelu_tanh", False),
    "relu": ("relu", False),
    "squared_relu": ("squared_relu", False),
    "geglu_tanh": ("gelu_tanh", True),
}
BACKENDS = ("auto", "triton", "cpp", "torch")
ATTENTION_BLOCKS = (16, 32, 64, 128)


@dataclass(frozen=True, kw_only=True)
class GLU:
    """Makes a gated activation `f(min(gate, clamp)) * (clip(linear, -clamp, clamp) + offset)`."""

    clamp: float | None = option(
        None, help="limit the gate from above, and the linear half on both sides", above=0
    )
    offset: float = option(0.0, help="add this to the linear half, after the clamp")
    sigmoid_slope: float = option(
        1.0, help="swiglu's gate is x * sigmoid(slope * x); 1.702 is quick GELU", above=0
    )

    def __post_init__(self) -> None:
        validate(self)

    def conflicts(self, activation: str) -> Iterator[tuple[str, str]]:
        """Find what an activation cannot have.

        Args:
            activation: Its name.

        Yields:
            The name of each such option that is set, and the remedy.
        """
        function, gated = ACTIVATIONS[activation]
        for name, is_set in ("clamp", self.clamp is not None), ("offset", self.offset != 0):
            if is_set and not gated:
                yield name, f"{activation} has no gate; use the activation swiglu or geglu"
        if self.sigmoid_slope != 1 and function != "silu":
            yield "sigmoid_slope", f"{activation} has no such sigmoid; use the activation swiglu"


@dataclass(frozen=True, kw_only=True)
class Routing:
    """How logits become the chosen experts and their weights."""

    score: str = option(
        "softmax",
        help="how logits become scores",
        choices=("softmax", "softmax_after_top_k", "sigmoid", "cosine"),
    )
    renormalize: bool | None = option(
        None, help="make the chosen experts' weights sum to 1 (default: unless top_k is 1)"
    )
    renormalize_after_drop: bool = option(False, help="renormalise only the choices that are kept")
    scale: float = option(1.0, help="multiply the chosen experts' weights by this", above=0)
    weigh: str = option(
        "output", help="which side of an expert its weight multiplies", choices=("output", "input")
    )
    bias: bool = option(False, help="add a learned bias to the router's logits")
    cosine_dim: int = option(256, help="width in which cosine scores are taken", at_least=1)
    groups: int = option(1, help="the experts form this many equal groups", at_least=1)
    top_groups: int = option(1, help="a token chooses within this many groups", at_least=1)
    group_rank_by: int | None = option(
        None,
        help="a group ranks by the sum of this many best scores (default: top_k // top_groups)",
        at_least=1,
    )
    balancing_bias: bool = option(False, help="even out the load by a bias on the choice alone")
    balancing_rate: float = option(
        0.001, help="how far that bias moves in a step", at_least=0, affects="training"
    )
    balance_when_frozen: bool = option(
        False, help="move that bias even while the router is frozen", affects="training"
    )
    random_logits: bool = option(
        False, help="for benchmarks: even out the load by random logits, in evaluation too"
    )

    def __post_init__(self) -> None:
        validate(self)


@dataclass(frozen=True, kw_only=True)
class Noise:
    """Randomness in routing. It acts in training alone."""

    jitter: float = option(
        0.0,
        help="multiply the router's input by numbers within this of 1",
        at_least=0,
        below=1,
        affects="training",
    )
    logits: float = option(
        0.0, help="standard deviation of normal noise on the logits", at_least=0, affects="training"
    )
    first_expert: str = option(
        "best", help="how the first is chosen", choices=("best", "sampled"), affects="training"
    )
    second_expert: str = option(
        "best",
        help="how the second and later ones are chosen",
        choices=("best", "sampled", "random"),
        affects="training",
    )
    output_masking: float = option(
        0.0, help="share of the experts' outputs that is zeroed", at_least=0, below=1
    )

    def __post_init__(self) -> None:
        validate(self)


def _weight(default: float, of: str) -> Any:
    return option(default, help=f"weight of {of}", at_least=0, affects="training")


@dataclass(frozen=True, kw_only=True)
class Losses:
    """The weights of the router's losses in `aux_loss`."""

    balance: float = _weight(0.01, "the balance loss")
    sequence: float = _weight(0.0, "the balance loss within each sequence")
    global_batch: float = _weight(0.0, "the balance loss over all ranks and microbatches")
    counting: str = option(
        "all",
        help="the choices that those three count",
        choices=("all", "first"),
        affects="training",
    )
    load_importance: float = _weight(0.0, "the load-and-importance loss")
    z: float = _weight(0.0, "the router's z loss")

    def __post_init__(self) -> None:
        validate(self)


@dataclass(frozen=True)
class Capacity:
    """Limits each expert to `ceil(factor * top_k * tokens / num_experts)` slots per call."""

    factor: float = option(1.0, help="drop what exceeds this multiple of an even load", above=0)
    _: KW_ONLY
    eval_factor: float | None = option(
        None, help="the factor in evaluation (default: the same)", above=0, affects="training"
    )
    eval_fraction: float = option(
        0.0,
        help="or, unless 0, an expert's slots in evaluation as a share of the tokens",
        at_least=0,
        affects="training",
    )
    minimum: int = option(1, help="the fewest slots that an expert has", at_least=1)
    rounding: str = option(
        "total", help="round the slots in all, or for each choice", choices=("total", "per_choice")
    )
    overflow: str = option(
        "position",
        help="the order in which choices take their slots",
        choices=("position", "choice", "score", "batch_priority", "random"),
    )
    drop: bool = option(True, help="false lifts the limit, as over a preset")

    def __post_init__(self) -> None:
        validate(self)
        if self.eval_factor and self.eval_fraction:
            raise ConfigError(
                "Capacity.eval_factor and Capacity.eval_fraction contradict each other: give one"
            )


@dataclass(frozen=True, kw_only=True)
class Shared:
    """An expert that every token visits. For several, add up their widths."""

    hidden_dim: int = option(0, help="hidden width of the shared expert; 0 is none", at_least=0)
    gate: str = option("none", help="how it is blended in", choices=("none", "sigmoid", "residual"))

    def __post_init__(self) -> None:
        validate(self)


@dataclass(frozen=True, kw_only=True)
class Latent:
    """Latent MoE: tokens are projected down for the routed experts, and their sum up again."""

    dim: int = option(0, help="width of the routed experts' tokens; 0 is model_dim", at_least=0)
    norm: str = option(
        "none", help="the norm before the projection up", choices=("none", "layer", "rms")
    )
    norm_eps: float = option(1e-5, help="that norm's epsilon", above=0)
    norm_zero_centered: bool = option(False, help="that norm multiplies by 1 + its weight")

    def __post_init__(self) -> None:
        validate(self)


@dataclass(frozen=True, kw_only=True)
class Exchange:
    """How tokens travel between ranks. Neither option changes a result beyond rounding."""

    chunks: int = option(
        1, help="send tokens in this many parts, while experts work", at_least=1, affects="speed"
    )
    ranks_per_node: int | None = option(
        None,
        help="how many of the exchanging ranks share a node; a token then crosses to a node once",
        at_least=1,
        affects="speed",
    )

    def __post_init__(self) -> None:
        validate(self)


@dataclass(frozen=True)
class MoEConfig:
    """The shape and behaviour of one `MoE` layer."""

    model_dim: int = option(help="width of a token", at_least=1)
    hidden_dim: int = option(help="hidden width of one expert", at_least=1)
    num_experts: int = option(help="number of experts, over all ranks", at_least=1)
    top_k: int = option(2, help="experts per token", at_least=1)
    _: KW_ONLY
    activation: str = option("swiglu", help="the experts' activation", choices=tuple(ACTIVATIONS))
    glu: GLU = GLU()
    bias: bool = option(False, help="give both of an expert's projections a bias")
    dropout: float = option(
        0.0, help="dropout on the experts' hidden units", at_least=0, below=1, affects="training"
    )
    routing: Routing = Routing()
    noise: Noise = Noise()
    losses: Losses = Losses()
    capacity: Capacity | None = None
    shared: Shared = Shared()
    latent: Latent = Latent()
    exchange: Exchange = Exchange()
    backend: str = option(
        "auto", help="the kernels that run the experts", choices=BACKENDS, affects="speed"
    )

    def __post_init__(self) -> None:
        validate(self)
        for path, refused, remedy in self._conflicts():
            if refused:
                raise ConfigError(
                    f"MoEConfig.{path}={value_at(self, path)!r} is not allowed: {remedy}"
                )

    def _conflicts(self) -> Iterator[tuple[str, Any, str]]:
        routing, experts = self.routing, self.num_experts
        groups, size = routing.groups, experts // routing.groups
        fewest = -(-self.top_k // max(size, 1))
        yield "top_k", self.top_k > experts, f"use 1 to num_experts ({experts})"
        for name, remedy in self.glu.conflicts(self.activation):
            yield f"glu.{name}", True, remedy
        yield "routing.groups", experts % groups, f"use a divisor of num_experts ({experts})"
        yield (
            "routing.top_groups",
            not fewest <= routing.top_groups <= groups,
            f"use {fewest} (to hold top_k experts) to routing.groups ({groups})",
        )
        yield (
            "routing.group_rank_by",
            (routing.group_rank_by or 0) > size,
            f"use at most the size of a group ({size})",
        )
        yield (
            "routing.renormalize",
            routing.renormalize is False and routing.score == "softmax_after_top_k",
            "a softmax after top-k sums to 1 by itself; use routing.score='softmax'",
        )
        yield (
            "routing.score",
            routing.score == "softmax_after_top_k" and not self.renormalizes,
            "at top_k=1 it is always 1, which would cut the router's gradient; use 'softmax'",
        )
        yield (
            "routing.balancing_bias",
            routing.balancing_bias
            and "sampled" in (self.noise.first_expert, self.noise.second_expert),
            "it cannot steer a sampled choice; use noise.first_expert and second_expert 'best'",
        )
        yield (
            "losses.load_importance",
            self.losses.load_importance and not self.noise.logits,
            "it estimates the load from the noise; set noise.logits above 0",
        )
        yield (
            "shared.gate",
            self.shared.gate != "none" and not self.shared.hidden_dim,
            "there is no shared expert; set shared.hidden_dim",
        )
        yield (
            "latent.norm",
            self.latent.norm != "none" and not self.latent.dim,
            "there is no latent projection; set latent.dim",
        )

    @staticmethod
    def from_preset(
        name: str, model_dim: int, hidden_dim: int, num_experts: int, **options: Any
    ) -> "MoEConfig":
        """The routing of a known model or library, with `options` over it.

        Args:
            name: The preset, such as `mixtral` or `deepseek_v3`.
            model_dim: The width of a token.
            hidden_dim: The hidden width of one expert.
            num_experts: The number of experts, over all ranks.
            options: Fields of `MoEConfig`. A dict changes some of a group's options:
                `capacity={"factor": 2}`. A group's own class, or None, replaces the group.

        Returns:
            The config.
        """
        sizes = {"model_dim": model_dim, "hidden_dim": hidden_dim, "num_experts": num_experts}
        for path, size in sizes.items():
            options_of(MoEConfig)[path].check(size)
        return unflatten(MoEConfig, presets.fill(name, by_path(MoEConfig, sizes | options)))

    @property
    def expert_dim(self) -> int:
        """The width of the tokens that travel, and that the routed experts take and give."""
        return self.latent.dim or self.model_dim

    @property
    def gated(self) -> bool:
        """Whether the activation has a gate, so that `w_in` has `2 * hidden_dim` rows."""
        return ACTIVATIONS[self.activation][1]

    @property
    def renormalizes(self) -> bool:
        """Whether the chosen experts' scores are scaled to sum to 1."""
        # A single renormalised score is always 1, which would cut the router's gradient.
        chosen = self.routing.renormalize
        return self.top_k > 1 if chosen is None else chosen

    @property
    def tallies_steps(self) -> bool:
        """Whether the layer counts its load over a step, which `update_balance` must end."""
        return self.routing.balancing_bias or self.losses.global_batch > 0


# For hosts and recipes, which build many layers from one config.
EXPERTS_PER_LAYER = Option(
    "experts_per_layer",
    tuple,
    True,
    None,
    Rule("num_experts for each MoE layer in turn, such as 4,8,16", at_least=1),
)


def experts_of_layers(
    per_layer: tuple[int, ...] | None, layers: int, name: str
) -> list[int | None]:
    """None where a layer has the common number. `name` is what the user calls the option."""
    if per_layer is not None and len(per_layer) != layers:
        raise ConfigError(
            f"{name} has {len(per_layer)} numbers: give one for each of the {layers} MoE layers"
        )
    return [*(per_layer or [None] * layers)]
