"""Our modules while transformers loads or initialises a model."""

import contextlib
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

from moe_layers import SparseAttention
from moe_layers.attention.stored import check_stamp
from moe_layers.options import ConfigError
from moe_transformers.model.attention.indexing import start_indexer

OWN_TENSORS = (".sparse.layout", ".sparse.layout_version")  # neither parameters nor buffers


class LayerAttention(SparseAttention):
    """The child `sparse` of a model's attention module."""

    is_set = True  # False from its construction beside meta weights until those get values

    def _load_from_state_dict(self, *arguments: Any) -> None:
        super()._load_from_state_dict(*arguments)
        self.is_set = True

    def load_grid(self, grid: Tensor, key: str) -> None:
        """That of a shorter `max_seq_length` becomes the top-left corner."""
        self._stored.load(grid, False, key)


def take_tensor(model: nn.Module, key: str, value: Tensor) -> bool:
    """Load a layout's grid or check its stamp, which are no parameters. False for other tensors."""
    path, _, name = key.rpartition(".")
    sparse = model.get_submodule(path) if key.endswith(OWN_TENSORS) else None
    if not isinstance(sparse, LayerAttention):
        return False
    if name == "layout":
        sparse.load_grid(value, key)
    else:
        check_stamp(value, sparse.pattern, sparse.causal, f"{path}.layout")
    return True


def layers_with_layouts(model: nn.Module) -> dict[str, Any]:
    """The model's attention modules that have one, by name."""
    return {
        name: module
        for name, module in model.named_modules()
        if isinstance(module._modules.get("sparse"), LayerAttention)
    }


@contextlib.contextmanager
def while_initialising(model: nn.Module) -> Iterator[None]:
    """Around `initialize_weights`, for a model that was built on the meta device."""
    yield
    for module in layers_with_layouts(model).values():
        if module.sparse.is_set or next(module.parameters()).is_meta:
            continue
        module.sparse.reset_parameters()
        module.sparse.is_set = True
        if "indexer_losses" in vars(module):
            start_indexer(module)


@contextlib.contextmanager
def while_finishing(model: nn.Module, loading_info: Any) -> Iterator[None]:
    """Around the step in which transformers initialises what the checkpoint lacks."""
    layers, missing = layers_with_layouts(model), {*loading_info.missing_keys}
    own = {name + key for name in layers for key in OWN_TENSORS}
    loading_info.missing_keys -= own  # taken above, or they follow from the config
    missing |= {key for key, _, _ in loading_info.mismatched_keys}
    for module in layers.values():
        module.sparse.is_set = True
    yield
    for name, module in layers.items():
        if not (weight := next(module.parameters())).is_meta:
            module.sparse.to(weight.device)
        if "indexer_losses" not in vars(module):
            continue
        keys = {f"{name}.indexer.{key}" for key in module.indexer.state_dict()}
        if keys <= missing:
            start_indexer(module)
        elif keys & missing:
            raise ConfigError(
                f"the checkpoint has an indexer without {min(keys & missing)}: save it again"
            )
        elif not module.indexer.step.is_meta:
            module.indexer.set_step(int(module.indexer.step))
