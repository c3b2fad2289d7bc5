"""The API reference is complete and current."""

import inspect
import re

import pytest

from support.processes import ROOT
from tools import api_reference


def test_the_page_is_current():
    assert (ROOT / "docs/api.md").read_text() == api_reference.page(), "run `make reference`"


@pytest.mark.parametrize("module", api_reference.MODULES)
def test_every_public_name_has_a_docstring_that_names_a_functions_arguments(module):
    lacking = []
    for name, target in api_reference.public_names(module).items():
        own = api_reference.members(target) if isinstance(target, type) else {}
        for member, one in {"": target, **own}.items():
            text = inspect.getdoc(one) or ""
            arguments = inspect.signature(one).parameters if inspect.isfunction(one) else ()
            unnamed = {word for word in arguments if not re.search(rf"\b{word}\b", text)}
            if not text or text.startswith(f"{name}(") or unnamed - {"self"}:
                lacking.append((name, member, unnamed))
    assert lacking == []
