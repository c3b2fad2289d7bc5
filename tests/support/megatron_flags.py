"""A tiny Megatron model and its data."""

import random

import numpy as np

from moe_megatron.recipe.host import MegatronHost

SPEC = "--spec moe_megatron layer_spec"


def tiny_flags(folder):
    """Writes the data into `folder`."""
    words = random.Random(0).choices(["mixture", "of", "experts", "routes", "each", "token"], k=900)
    text = " ".join(words).encode()
    MegatronHost().write_text([np.frombuffer(text, np.uint8)], folder / "train", 256)
    return (
        f"--data-path {folder}/train --vocab-size 128 --seq-length 16 --num-layers 2 "
        "--hidden-size 16 --num-attention-heads 4 --ffn-hidden-size 24 --hidden-dropout 0 "
        "--attention-dropout 0 --init-method-std 0.2 --micro-batch-size 2 --global-batch-size 8 "
        "--train-iters 20 --lr 0.01 --num-experts 4 --moe-ffn-hidden-size 12 "
        "--moe-aux-loss-coeff 0.05"
    )
