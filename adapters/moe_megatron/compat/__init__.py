"""Makes Megatron run without CUDA, Transformer Engine or Apex, its files unedited.

The cures change the whole process, so only our launchers install them.
"""

import os

from moe_megatron.compat.registry import CURES, When


def install(for_script: bool = False) -> None:
    """Call it before Megatron is imported. `for_script` adds the cures of `megatron.training`."""
    import torch

    # Importing these registers their cures, in the order in which they must be applied.
    from moe_megatron.compat import cuda_stand_ins, megatron_faults  # noqa: F401

    skipped = os.environ.get("MOE_LAYERS_SKIP_CURES", "").split(",")
    on_cpu = not torch.cuda.is_available()
    needed = {When.ALWAYS: True, When.ON_CPU: on_cpu, When.FOR_SCRIPT_ON_CPU: on_cpu and for_script}
    for name, cure in CURES.items():
        if needed[cure.when] and not cure.applied and not {name, "all"} & set(skipped):
            cure.applied = True
            cure.apply()
