"""Send tokens to the ranks that hold their experts, and combine what returns."""

from moe_layers.parallel.dispatch.all_to_all import AllToAll
from moe_layers.parallel.dispatch.protocol import Chunk, Dispatcher, Received, run_stages
from moe_layers.parallel.dispatch.traffic import Traffic

__all__ = ["AllToAll", "Chunk", "Dispatcher", "Received", "Traffic", "run_stages"]
