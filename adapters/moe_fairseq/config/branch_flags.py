"""The flags that only fairseq's `moe` and `nllb` branches have: ignored with a notice, or refused.

Those that we honour are in `flags.py`.
"""

import argparse
import logging
from typing import Any

logger = logging.getLogger(__name__)

# These change no result. Each has what happens instead; a name that ends in = takes a value.
IGNORED = {
    "--num-workers-valid=": "--num-workers serves validation too",
    "--is-moe": "the checkpoint says whether it has experts",
    "--replication-count=": "a checkpoint loads on any parallel layout",
    "--ignore-suffix": "a checkpoint is one file",
    "--synchronize-checkpoints-before-copy": "a checkpoint is one file",
    "--symlink-best-and-last-checkpoints --symlink": "they are copies",
    "--no-best-checkpoints": "checkpoint_best.pt is written",
    "--no-save-optimizer-state-on-training-finished": "the last checkpoint keeps that state",
    "--record-a2a-perf-stats": "exchange_ms and exchange_mb are logged with split experts",
    "--log-nvidia-smi": "its output is not logged",
    "--use-tutel-moe": "our kernels run",
    "--use-fused-softmax": "torch's softmax runs",
    "--init-model-on-gpu": "the model is built on the CPU",
    "--pad-to-fixed-length": "ranks may have batches of different shapes",
    "--train-with-epoch-remainder-batch": "that is the default, unless --skip-remainder-batch",
}
_NO_CMR = "there is no conditional MoE routing; --moe-shared-hidden-dim gives a shared expert"
_NO_MONOLINGUAL = "fairseq 0.12.2 has no such data sources for translation"
# These change the model, the data or the update. A value of 0 or nothing is accepted.
REFUSED = {
    "--moe-cmr --cmr-log-lang-gates --moe-cmr-xgpu": _NO_CMR,
    "--cmr-gate-drop= --cmr-gate-loss-wt= --cmr-gate-loss-p=": _NO_CMR,
    "--moe-fom=": "there is no final output masking; --moe-eom masks the experts' outputs",
    "--moe-local-drop=": "routing to local experts would tie the result to the parallel layout",
    "--moe-eval-capacity-max-seqlen": "use --moe-eval-capacity-token-fraction",
    "--dummy-a2a": "the all-to-all cannot be skipped",
    "--alternate-ffn-embed-dim= --alternate-decoder-ffn-embed-dim=": "dense layers have one width",
    "--alibi --decoder-learned-sinusoidal": "positions are sinusoidal or learned",
    "--scale-heads-inside": "use --scale-heads",
    "--no-emb-dropout": "--dropout applies to the embeddings too",
    "--pass-tokens-transformer-layer": "a layer does not see the tokens",
    "--use-stable-embedding --stable-emb --block-wise": "there is no 8-bit Adam",
    "--freeze-up-to-layer=": "no flag freezes layers",
    "--zero-lr-warmup-steps=": "the warm-up starts at the first step",
    "--s3-upload-path= --s3-dir=": "checkpoints are not uploaded",
    "--use-local-shard-size": "pairs are sampled by their sizes over all shards",
    "--one-dataset-per-batch": "a batch mixes language pairs",
    "--enable-m2m-validation --eval-lang-pairs=": "the pairs of --lang-pairs are validated",
    "--add-data-source-prefix-tags --add-ssl-task-tokens --ignore-mmt-main-data": _NO_MONOLINGUAL,
    "--finetune-dict-specs= --mixed-multitask-denoising-prob=": _NO_MONOLINGUAL,
}


def reasons_in(table: dict[str, str]) -> dict[str, str]:
    """`IGNORED` or `REFUSED`, with an entry for each flag."""
    return {name.rstrip("="): why for names, why in table.items() for name in names.split()}


def _is_off(value: Any) -> bool:
    return isinstance(value, str) and not value.strip("0.")


class _Ignore(argparse.Action):
    def __call__(self, parser: Any, namespace: Any, value: Any, flag: Any = None) -> None:
        logger.warning("moe-layers: %s has no effect here: %s", flag, self.const)


class _Refuse(argparse.Action):
    def __call__(self, parser: Any, namespace: Any, value: Any, flag: Any = None) -> None:
        if not _is_off(value):
            parser.error(f"{flag} cannot be used: {self.const}. Leave it out")


def add_to(parser: argparse.ArgumentParser, refuses: bool) -> None:
    """Add each of these flags that `parser` lacks. They leave nothing in the parsed arguments.

    Args:
        parser: One that has the flags of the model and the task, which keep their meaning.
        refuses: Whether the refused flags are added too.
    """
    for table, action in ((IGNORED, _Ignore), (REFUSED if refuses else {}, _Refuse)):
        for names, reason in table.items():
            for name in names.split():
                if (flag := name.removesuffix("=")) not in parser._option_string_actions:
                    parser.add_argument(
                        flag, action=action, const=reason, nargs=0 if flag == name else None,
                        default=argparse.SUPPRESS, help=argparse.SUPPRESS,
                    )  # fmt: skip
