"""A rank's piece of the experts' weights, and its place in the whole tensors."""

from dataclasses import dataclass

from torch import Tensor

from moe_layers.config import MoEConfig

Index = tuple[slice, ...]


@dataclass(frozen=True)
class Shard:
    """Every tensor is cut both ways, so that no two ranks of one replica hold the same number."""

    config: MoEConfig
    expert_rank: int = 0
    expert_size: int = 1
    tensor_rank: int = 0
    tensor_size: int = 1

    @property
    def experts(self) -> range:
        count = self.config.num_experts // self.expert_size
        return range(self.expert_rank * count, (self.expert_rank + 1) * count)

    def share_of(self, size: int) -> range:
        """This tensor rank's part of `range(size)`."""
        rank, ranks = self.tensor_rank, self.tensor_size
        return range(size * rank // ranks, size * (rank + 1) // ranks)

    def whole_shape(self, name: str) -> tuple[int, ...]:
        """`name` is that of a parameter of `Experts`."""
        config = self.config
        projected = config.hidden_dim * (2 if config.gated else 1)
        return config.num_experts, *{
            "w_in": (projected, config.model_dim),
            "w_out": (config.model_dim, config.hidden_dim),
            "in_proj.bias": (projected,),
            "out_proj.bias": (config.model_dim,),
        }[name]

    def _cuts(self, name: str) -> tuple[int, list[range]]:
        """The dimension that tensor ranks cut, and this rank's ranges of it."""
        hidden = self.config.hidden_dim
        units = self.share_of(hidden)
        if name == "w_out":
            return 2, [units]
        if name == "out_proj.bias":
            return 1, [self.share_of(self.config.model_dim)]
        if self.config.gated:  # a gate row stays with the row that it gates
            return 1, [units, range(hidden + units.start, hidden + units.stop)]
        return 1, [units]

    def shape(self, name: str) -> tuple[int, ...]:
        shape, (dim, cuts) = [*self.whole_shape(name)], self._cuts(name)
        shape[0], shape[dim] = len(self.experts), sum(map(len, cuts))
        return tuple(shape)

    def pieces(self, name: str) -> list[tuple[Index, Index]]:
        """Pairs of an index into this rank's tensor and the same numbers' index into the whole."""
        (dim, cuts), experts = self._cuts(name), slice(self.experts.start, self.experts.stop)
        between = (slice(None),) * (dim - 1)
        return [
            (
                (slice(None), *between, slice(number * len(cut), (number + 1) * len(cut))),
                (experts, *between, slice(cut.start, cut.stop)),
            )
            for number, cut in enumerate(cuts)
        ]

    def take(self, name: str, whole: Tensor) -> Tensor:
        """A copy of this rank's piece."""
        local = whole.new_empty(self.shape(name))
        for here, there in self.pieces(name):
            local[here] = whole[there]
        return local

    @property
    def place(self) -> dict[str, list[int]] | None:
        """For a checkpoint's stamp. None when the shard is everything."""
        if self.expert_size * self.tensor_size == 1:
            return None
        units = self.share_of(self.config.hidden_dim)
        return {
            "experts": [self.experts.start, self.experts.stop],
            "hidden_units": [units.start, units.stop],
        }
