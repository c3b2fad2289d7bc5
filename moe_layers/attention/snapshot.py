"""Schedules are made on the host, from a copy of the layout that must never be stale."""

import torch
from torch import Tensor


class Snapshot:
    """Schedules are cached by the copy's identity, so it is replaced whenever the
    layout changes.
    """

    def __init__(self) -> None:
        self._source: Tensor | None = None
        self._version = -1
        self._on_host = self._on_device = torch.empty(0, device="cpu")

    def of(self, layout: Tensor, rows: slice) -> Tensor:
        """`rows` are those that the caller will read."""
        if layout.is_meta:
            return layout
        version = -1 if layout.is_inference() else layout._version
        if self._source is layout and self._version == version:
            # A broadcast, or a write through `.data`, leaves no trace but the values.
            same = (layout[:, rows] == self._on_device[:, rows]).all()
            if not layout.is_cpu and version >= 0:  # reading `same` would make the host wait
                torch._assert_async(
                    same, "the layout was overwritten: use load_state_dict or copy_"
                )
                return self._on_host
            if same:
                return self._on_host
        with torch.inference_mode(False):
            current = layout.to("cpu", torch.bool, copy=True)
            if not torch.equal(current, self._on_host):
                self._on_host = current
            self._on_device = self._on_host.to(layout.device)
        self._source, self._version = layout, version
        return self._on_host
