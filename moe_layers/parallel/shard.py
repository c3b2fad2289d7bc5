"""Which part of the experts a rank holds. Each of their parameters carries its own shard.

Gradient sync, clipping, DDP and checkpoints ask the parameter (`shard_of`), so they do not depend
on the type or the name of the module around it.
"""

import copy
import functools
from collections import OrderedDict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, Self

import torch
from torch import Tensor, nn

from moe_layers.config import MoEConfig
from moe_layers.options import ConfigError
from moe_layers.parallel.groups import Groups, is_dtensor, rank_in, ranks_of, size_of

Index = tuple[slice, ...]
_ATTRIBUTE = "_moe_layers_shard"


def _share(size: int, rank: int, ranks: int) -> range:
    return range(size * rank // ranks, size * (rank + 1) // ranks)


@dataclass(frozen=True, kw_only=True)
class ParameterShard:
    """The place of one rank's parameter in the whole tensor, which is [experts, ...].

    Expert ranks split dimension 0 and tensor ranks split `tensor_dim`, so no two ranks of one
    replica hold the same element.
    """

    whole_shape: tuple[int, ...]
    tensor_dim: int = 1
    sections: int = 1  # of `tensor_dim`, each split alone: 2 keeps a gate row with its up row
    expert_rank: int = 0
    expert_size: int = 1
    tensor_rank: int = 0
    tensor_size: int = 1
    # False if the parameter is this rank's own, but how the ranks' parts fit together is unknown.
    has_place: bool = True
    groups: Groups = field(default_factory=Groups, compare=False, repr=False)

    @property
    def is_split(self) -> bool:
        """Whether other ranks hold other parts of the tensor."""
        return self.expert_size * self.tensor_size > 1

    @property
    def experts(self) -> range:
        """The experts that this rank holds."""
        return _share(self.whole_shape[0], self.expert_rank, self.expert_size)

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of this rank's parameter."""
        if not self.has_place:
            return self.whole_shape
        shape = [len(self.experts), *self.whole_shape[1:]]
        if self.tensor_dim < len(shape):
            shape[self.tensor_dim] = sum(map(len, self._ranges()))
        return tuple(shape)

    def _ranges(self) -> list[range]:
        size = self.whole_shape[self.tensor_dim] // self.sections
        own = _share(size, self.tensor_rank, self.tensor_size)
        return [range(n * size + own.start, n * size + own.stop) for n in range(self.sections)]

    def pieces(self) -> list[tuple[Index, Index]]:
        """Locate this rank's elements.

        Returns:
            For each section, `(local, whole)` such that `parameter[local] == tensor[whole]`.
        """
        experts = slice(self.experts.start, self.experts.stop)
        if len(self.whole_shape) == 1:
            return [((slice(None),), (experts,))]
        between = (slice(None),) * (self.tensor_dim - 1)
        return [
            (
                (slice(None), *between, slice(number * len(cut), (number + 1) * len(cut))),
                (experts, *between, slice(cut.start, cut.stop)),
            )
            for number, cut in enumerate(self._ranges())
        ]

    def take(self, whole: Tensor) -> Tensor:
        """Copy this rank's part out of the whole tensor.

        Args:
            whole: a tensor of `whole_shape`.

        Returns:
            A new tensor of `shape`.
        """
        local = whole.new_empty(self.shape)
        for here, there in self.pieces():
            local[here] = whole[there]
        return local


@dataclass(frozen=True)
class Shard:
    """A rank's part of one layer's experts."""

    config: MoEConfig
    groups: Groups

    @property
    def tensor_size(self) -> int:
        """The number of ranks that split each expert."""
        return size_of(self.groups.tensor)

    @property
    def experts(self) -> range:
        """The experts that this rank holds."""
        group = self.groups.expert
        return _share(self.config.num_experts, rank_in(group), size_of(group))

    def share_of(self, size: int) -> range:
        """Split a dimension among the tensor ranks.

        Args:
            size: its length.

        Returns:
            This rank's part of `range(size)`.
        """
        return _share(size, rank_in(self.groups.tensor), self.tensor_size)

    @property
    def place(self) -> dict[str, list[int]] | None:
        """The experts and hidden units, as a version stamp states them. None if unsplit."""
        if not self.groups.splits_experts:
            return None
        units = self.share_of(self.config.hidden_dim)
        return {
            "experts": [self.experts.start, self.experts.stop],
            "hidden_units": [units.start, units.stop],
        }


class _Mark:
    """The attribute on a parameter.

    torch pickles a parameter's attributes. This one leaves its process groups out and becomes
    plain data, so that `torch.save` and `torch.load(weights_only=True)` take the parameter.
    """

    def __init__(self, shard: ParameterShard) -> None:
        self.shard = shard

    def __reduce__(self) -> tuple[Any, ...]:
        return OrderedDict, ([item for item in vars(self.shard).items() if item[0] != "groups"],)


def set_shard(parameter: Tensor, shard: ParameterShard) -> None:
    """Declare which part of a larger tensor a parameter is.

    Args:
        parameter: this rank's part, of shape `shard.shape`.
        shard: its place in the whole tensor.
    """
    vars(parameter)[_ATTRIBUTE] = _Mark(shard)


def shard_of(parameter: Any) -> ParameterShard | None:
    """Read a parameter's shard.

    Args:
        parameter: a parameter, or any other value of `state_dict(keep_vars=True)`.

    Returns:
        Its shard, or None if it is not an expert's parameter.
    """
    mark = getattr(parameter, _ATTRIBUTE, None)
    if mark is None:
        return None
    return mark.shard if isinstance(mark, _Mark) else ParameterShard(**mark)


def shards_in(model: nn.Module) -> dict[Tensor, ParameterShard]:
    """Find the experts' parameters, those that were replaced or added by hand included.

    Args:
        model: any module, wrapped or not.

    Returns:
        Each parameter that has a shard, in the order of `model.parameters()`.
    """
    for module in model.modules():
        if hasattr(type(module), "mark_parameters"):
            module.mark_parameters()  # type: ignore[operator]
    return {p: shard for p in model.parameters() if (shard := shard_of(p))}


def split_parameters(model: nn.Module) -> dict[Tensor, ParameterShard]:
    """Find the parameters that differ from rank to rank.

    Args:
        model: any module, wrapped or not.

    Returns:
        Those of `shards_in(model)` of which other ranks hold other parts.
    """
    return {p: shard for p, shard in shards_in(model).items() if shard.is_split}


def split_tensors(model: nn.Module) -> dict[Tensor, ParameterShard]:
    """Find all state that differs from rank to rank.

    Args:
        model: any module, wrapped or not.

    Returns:
        `split_parameters(model)`, and the buffers that were added to split experts, such as masks.
    """
    split = split_parameters(model)
    return split | {b: shard for b in model.buffers() if (shard := shard_of(b)) and shard.is_split}


def refuse_unplaced(model: nn.Module, frozen_too: bool = False) -> None:
    """Refuse a tensor that could be neither trained nor saved as on one process.

    Args:
        model: any module, wrapped or not.
        frozen_too: whether to look at tensors that take no gradient as well.
    """
    for tensor, shard in split_tensors(model).items():
        if not shard.has_place and (frozen_too or tensor.requires_grad):
            named = (*model.named_parameters(), *model.named_buffers())
            raise ConfigError(
                f"{next(name for name, one in named if one is tensor)} was added to split experts, "
                "and its place in a whole tensor is unknown: give it the shape of the weight that "
                "it changes; or one row for each of this rank's experts, with no tensor parallelism"
            )


def for_this_rank(saved: Any, own: Tensor, shard: ParameterShard) -> Any:
    """Cut a loaded tensor to size, so that whole tensors load on any parallel layout.

    Args:
        saved: a value of a state dict.
        own: the tensor that it is for.
        shard: that tensor's.

    Returns:
        This rank's part if `saved` is whole and `own` is not, and otherwise `saved`.
    """
    cuts = shard.is_split and shard.has_place and not is_dtensor(own)
    if not (cuts and isinstance(saved, Tensor) and saved.shape == shard.whole_shape):
        return saved
    whole: Any = saved
    if not is_dtensor(whole):
        return shard.take(whole)
    ours = whole.device_mesh.mesh_dim_names == ("expert",) and whole.to_local().shape == shard.shape
    return whole.to_local() if ours else shard.take(whole.full_tensor())


@functools.cache
def _spans_replicas(mesh: Any, groups: Groups) -> bool:
    return sorted(mesh.mesh.flatten().tolist()) == ranks_of(groups.replica)


class ShardedModule(nn.Module):
    """A module whose parameters keep their shards.

    torch drops a parameter's attributes whenever it makes a new parameter: in `to_empty`,
    `load_state_dict(assign=True)` and `deepcopy`. This class puts the shards back.

    Args:
        config: the layer's config.
        groups: the ranks that split its experts.
    """

    def __init__(self, config: MoEConfig, groups: Groups) -> None:
        super().__init__()
        self.config, self.groups, self.shard = config, groups, Shard(config, groups)
        self._shards_by_name: dict[str, ParameterShard] = {}
        self.register_load_state_dict_post_hook(_mark_after_load)

    def new_parameter(
        self, *shape: int, tensor_dim: int = 1, sections: int = 1, **factory: Any
    ) -> nn.Parameter:
        """Allocate this rank's part of a stacked weight. Call `mark_parameters` once all are set.

        Args:
            shape: that of one whole expert's weight.
            tensor_dim: the dimension of the stacked weight that tensor ranks split.
            sections: the equal sections of that dimension, each of which is split alone.
            factory: `device` and `dtype`.

        Returns:
            An uninitialised parameter that carries its shard.
        """
        whole_shape = (self.config.num_experts, *shape)
        shard = self._shard(whole_shape=whole_shape, tensor_dim=tensor_dim, sections=sections)
        set_shard(parameter := nn.Parameter(torch.empty(shard.shape, **factory)), shard)
        return parameter

    def _shard(self, **fields: Any) -> ParameterShard:
        expert, tensor = self.groups.expert, self.groups.tensor
        return ParameterShard(
            expert_rank=rank_in(expert), expert_size=size_of(expert),
            tensor_rank=rank_in(tensor), tensor_size=size_of(tensor),
            groups=self.groups, **fields,
        )  # fmt: skip

    def _named_tensors(self) -> Iterator[tuple[str, Tensor]]:
        yield from self.named_parameters()
        count = len(self.shard.experts)
        yield from ((name, one) for name, one in self.named_buffers() if one.shape[:1] == (count,))

    def mark_parameters(self) -> None:
        """Give a parameter that lacks its shard the one that was last seen under its name."""
        for name, parameter in self._named_tensors():
            shard = shard_of(parameter)
            if shard is None or shard.groups is not self.groups:
                shard = self._shard_by_name(name, parameter)
                set_shard(parameter, shard)
            self._shards_by_name[name] = shard

    def _shard_by_name(self, name: str, tensor: Tensor) -> ParameterShard:
        """`w_in_mask` and `parametrizations.w_in.0.delta` lie as `w_in` does, if shaped like it."""
        for known in (name, *self._shards_by_name):
            if known in name and (shard := self._shards_by_name.get(known)):
                whole = is_dtensor(tensor) and tensor.shape == shard.whole_shape
                if whole or tensor.shape == shard.shape:
                    return shard
        return self.shard_of_added(tensor)

    def shard_of_added(self, parameter: Tensor) -> ParameterShard:
        """Place a parameter that the user adds, such as a LoRA factor.

        Args:
            parameter: it serves this rank's experts.

        Returns:
            Its shard, which has a place if the parameter has a row for each of those experts.
        """
        shape = tuple(parameter.shape)
        if self.shard.tensor_size == 1 and shape[:1] == (len(self.shard.experts),):
            return self._shard(whole_shape=(self.config.num_experts, *shape[1:]))
        return self._shard(whole_shape=shape, has_place=False)

    def _refuse_foreign_fsdp(self, name: str, value: Any) -> None:
        if not (is_dtensor(value) and self.groups.splits_experts):
            return
        shard = self._shards_by_name.get(name)
        is_whole = shard is not None and shard.has_place and value.shape == shard.whole_shape
        if not (is_whole or _spans_replicas(value.device_mesh, self.groups)):
            raise ConfigError(
                "torch's fully_shard would mix the experts of different ranks: use "
                "moe_layers.fully_shard(module, groups), or list them in its ignored_params"
            )

    def __setattr__(self, name: str, value: Any) -> None:
        """FSDP swaps each parameter for a DTensor, and then sets a flag on every module."""
        self._refuse_foreign_fsdp(name, value)
        super().__setattr__(name, value)
        if name == "_is_fsdp_managed_module":
            self.mark_parameters()
            for path, parameter in self.named_parameters():
                self._refuse_foreign_fsdp(path, parameter)

    @property
    def place(self) -> dict[str, list[int]] | None:
        """What a state dict holds, as `Shard.place`. Whole DTensors count as unsplit."""
        self.mark_parameters()
        whole = (
            is_dtensor(weight) and weight.shape == self._shards_by_name[name].whole_shape
            for name, weight in self.named_parameters()
        )
        return None if all(whole) else self.shard.place

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        self.mark_parameters()  # a parametrization may have renamed one since the last call
        super()._apply(fn, recurse)
        self.mark_parameters()
        return self

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        """Whole tensors load on any parallel layout."""
        self.mark_parameters()
        for name, own in self._named_tensors():
            if (key := prefix + name) in state_dict:
                state_dict[key] = for_this_rank(state_dict[key], own, self._shards_by_name[name])
        super()._load_from_state_dict(state_dict, prefix, *args)

    def __getstate__(self) -> dict[str, Any]:
        self.mark_parameters()
        state: dict[str, Any] = super().__getstate__()
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "_shards_by_name" not in state:  # version 0.1 pickled no shards
            new = type(self)(self.config, self.groups, device="meta")  # type: ignore[call-arg]
            self.shard, self._shards_by_name = new.shard, new._shards_by_name
            self.register_load_state_dict_post_hook(_mark_after_load)
        self.mark_parameters()

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """Without this, torch would copy a parametrized module by a path of its own."""
        twin = memo[id(self)] = type(self).__new__(type(self))
        twin.__setstate__(copy.deepcopy(ShardedModule.__getstate__(self), memo))
        return twin


def _mark_after_load(module: ShardedModule, _incompatible_keys: Any) -> None:
    module.mark_parameters()
