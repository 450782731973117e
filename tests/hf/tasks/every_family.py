"""Each tiny family against transformers, as floats and quantized. It takes minutes, so `make test` leaves it out."""

import pytest

import ptec
from ptec import hf
from tests.hf.tasks.families import FAMILIES
from tests.support import compiled


@pytest.mark.parametrize("family", FAMILIES)
def test_family(family, tmp_path):
    FAMILIES[family].saved(tmp_path)
    source = hf.load(tmp_path, task=FAMILIES[family].task)
    for recipe in (None, "int8", "8da4w"):
        verdict = ptec.check(compiled(source, quantize=recipe), source, quantize=recipe)
        assert verdict, (recipe, verdict)
