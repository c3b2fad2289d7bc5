"""Every option of the layer. Host flags and recipe keys are derived from these classes."""

from dataclasses import KW_ONLY, dataclass

from moe_layers.options import ConfigError, option, validate

# Name -> (elementwise function, whether it gates a second projection).
ACTIVATIONS = {
    "swiglu": ("silu", True),
    "geglu": ("gelu", True),
    "gelu": ("gelu", False),
    "gelu_tanh": ("gelu_tanh", False),
    "relu": ("relu", False),
    "squared_relu": ("squared_relu", False),
}
BACKENDS = ("auto", "triton", "cpp", "torch")


@dataclass(frozen=True, kw_only=True)
class Routing:
    """How the router's probabilities become the weights of the chosen experts."""

    renormalize: bool | None = option(
        None, help="make the chosen experts' weights sum to 1 (default: unless top_k is 1)"
    )
    bias: bool = option(False, help="add a learned bias to the router's logits")

    def __post_init__(self) -> None:
        validate(self)


@dataclass(frozen=True, kw_only=True)
class Losses:
    """The weights of the router's losses in `aux_loss`."""

    balance: float = option(0.01, help="weight of the balance loss", at_least=0, affects="training")
    z: float = option(0.0, help="weight of the router's z loss", at_least=0, affects="training")

    def __post_init__(self) -> None:
        validate(self)


@dataclass(frozen=True)
class Capacity:
    """Gives each expert `ceil(factor * top_k * tokens / num_experts)` places per call."""

    factor: float = option(help="drop what exceeds this multiple of an even load", above=0)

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
        help="exchange within groups of this many ranks first, then across them",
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
    bias: bool = option(False, help="give both of an expert's projections a bias")
    dropout: float = option(
        0.0, help="dropout on the experts' hidden units", at_least=0, below=1, affects="training"
    )
    routing: Routing = Routing()
    losses: Losses = Losses()
    capacity: Capacity | None = None
    exchange: Exchange = Exchange()
    backend: str = option(
        "auto", help="the kernels that run the experts", choices=BACKENDS, affects="speed"
    )

    def __post_init__(self) -> None:
        validate(self)
        if self.top_k > self.num_experts:
            raise ConfigError(
                f"MoEConfig.top_k={self.top_k} is not allowed: "
                f"use 1 to num_experts ({self.num_experts})"
            )

    @property
    def gated(self) -> bool:
        return ACTIVATIONS[self.activation][1]

    @property
    def renormalizes(self) -> bool:
        # A single renormalised score is always 1, which would cut the router's gradient.
        chosen = self.routing.renormalize
        return self.top_k > 1 if chosen is None else chosen
