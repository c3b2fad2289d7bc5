"""The devices that a plan is for."""

from typing import NamedTuple


class Hardware(NamedTuple):
    """The default rates are assumptions: round figures below an H100 cluster's peaks, in bf16."""

    devices: int
    memory: int  # of a device, in bytes
    per_node: int = 8
    headroom: float = 0.2  # the share of the memory for what the estimates leave out
    tflops: float = 400.0
    memory_bandwidth: float = 2500.0  # GB/s, like the next two
    within_nodes: float = 300.0  # for each device, one way
    between_nodes: float = 40.0

    @property
    def nodes(self) -> int:
        """The machines. Fewer devices than a node has take a part of one."""
        return -(-self.devices // self.per_node)

    @property
    def usable(self) -> float:
        """The bytes that a rank's estimate may reach."""
        return self.memory * (1 - self.headroom)
