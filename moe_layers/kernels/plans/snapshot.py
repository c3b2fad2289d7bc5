"""Schedules are made on the host, from a copy of the layout that must never be stale."""

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

_snapshots = WeakIdKeyDictionary()  # of each live layout; None for a copy


class Snapshot:
    """Schedules are cached by the copy's identity, so it is replaced when the layout changes."""

    def __init__(self) -> None:
        self._version: int | None = None
        self._on_host = self._on_device = torch.empty(0, device="cpu")

    def of(self, layout: Tensor, rows: slice) -> Tensor:
        version = -1 if layout.is_inference() else layout._version
        if self._version == version and self._on_device.device == layout.device:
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
                self._on_host, _snapshots[current] = current, None
            self._on_device = self._on_host.to(layout.device)
        self._version = version
        return self._on_host


def on_host(layout: Tensor, rows: slice) -> Tensor:
    """A copy that never changes, and is up to date in these rows. Areas need none."""
    if layout.is_meta or layout.dtype != torch.bool:
        return layout
    if (snapshot := _snapshots.setdefault(layout, Snapshot())) is None:
        return layout
    copy: Tensor = snapshot.of(layout, rows)
    return copy
