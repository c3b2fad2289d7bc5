"""Every back end on every device that it runs on."""

import os

import pytest

_INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"

on_every_backend = pytest.mark.parametrize(
    ("backend", "device"),
    [
        pytest.param("cpp", "cpu", id="cpp"),
        pytest.param("torch", "cpu", id="torch"),
        pytest.param(
            "triton",
            "cpu",
            id="interpreter",
            marks=pytest.mark.skipif(not _INTERPRETED, reason="the kernels run on the GPU here"),
        ),
        pytest.param("triton", "cuda", id="triton-cuda", marks=pytest.mark.gpu),
        pytest.param("torch", "cuda", id="torch-cuda", marks=pytest.mark.gpu),
    ],
)
