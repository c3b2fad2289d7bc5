"""Every compatibility patch of Megatron. Its files stay unedited.

`cuda_stand_ins` and `workarounds` make it run without CUDA, Transformer Engine or Apex, and
`writers` mends the processes that write checkpoints; `install` applies them. `hooks` lets our
layers into the places where Megatron has no extension point. `validation` serves
`moe-layers check`.
"""

import sys

from moe_layers.compat.registry import patches_of

PATCHES = patches_of("megatron")
# It declares Python 3.12, and runs on 3.11.
INSTALL_MUON = "pip install --ignore-requires-python emerging-optimizers==0.3.0"


def install(for_script: bool = False) -> None:
    """Apply the patches that this machine needs. Call it before Megatron is imported.

    Args:
        for_script: Whether to add those that `megatron.training` needs on a CPU.
    """
    import torch

    from moe_megatron.compat import cuda_stand_ins, validation, workarounds, writers  # noqa: F401

    workarounds.typing_override()
    workarounds.muon_package()
    on_cpu = not torch.cuda.is_available()
    if on_cpu:
        cuda_stand_ins.cuda_device()
        cuda_stand_ins.cuda_tensor_types()
        cuda_stand_ins.cuda_streams()
        cuda_stand_ins.cuda_random_state()
        if for_script:
            cuda_stand_ins.cuda_presence()
        workarounds.compiled_fusions()
        workarounds.cuda_only_libraries()
        # Those from here on import Megatron.
        workarounds.random_state_tracker()
        workarounds.rotary_device()
        workarounds.pipeline_sends()
        workarounds.all_to_all_sizes()
        writers.checkpoint_writer()
    if sys.version_info < (3, 12):
        workarounds.warning_prefixes()
    writers.writer_lifetime()
    workarounds.router_without_transformer_engine()
    workarounds.classes_without_transformer_engine()
    workarounds.recompute_without_transformer_engine()
    workarounds.own_experts_with_biases()
    workarounds.torch_norm_under_sequence_parallelism()
    workarounds.distributed_optimizer_steps()
    if for_script:
        workarounds.prediction_with_a_spec()
    if on_cpu and for_script:
        workarounds.training_start_up()
