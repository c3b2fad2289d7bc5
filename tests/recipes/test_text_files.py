"""Text in every way that it may be saved."""

import bz2
import gzip
import itertools
import lzma

import pytest

from moe_recipes.text_files import text_blocks, text_lines

LINES = ["Größe 😀\u2028and\x85more\x0c", "", "long " * 20_000, "the end"]
COMPRESSORS = {
    "plain": bytes,
    "gzip": gzip.compress,
    "bzip2": bz2.compress,
    "xz": lzma.compress,
    "joined gzip": lambda data: gzip.compress(data[:1]) + gzip.compress(data[1:]),
}


@pytest.mark.parametrize("compressor", COMPRESSORS)
@pytest.mark.parametrize("name", ["text", "text.gz"])
def test_the_content_decides_how_a_file_is_read(tmp_path, compressor, name):
    marked = [(f"utf-{bits}", "\ufeff") for bits in ("8", "16-le", "16-be", "32-le", "32-be")]
    for (encoding, mark), end in itertools.product([("utf-8", ""), *marked], ["\n", "\r\n", "\r"]):
        saved = COMPRESSORS[compressor]((mark + end.join(LINES)).encode(encoding))
        (path := tmp_path / name).write_bytes(saved)
        told = []
        assert "".join(text_blocks(path, told.append)) == "\n".join(LINES)
        assert list(text_lines(path)) == LINES
        assert 0.9 * len(saved) < sum(told) <= len(saved)
