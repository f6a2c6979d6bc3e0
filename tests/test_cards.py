"""Triton's own compiler takes each kernel at its published size, and the result fits the card."""

import json
import os
import subprocess
import sys

import pytest

from tests.cards import CARDS
from tests.manifests import MANIFESTS

pytest.importorskip("triton")


def check(card, dtype, models, cache):
    variables = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(cache)}
    command = [sys.executable, "-W", "error::UserWarning", "-m", "tests.cards", card, dtype, *models]
    report = json.loads(subprocess.run(command, env=variables, stdout=subprocess.PIPE, check=True).stdout)
    assert report["failures"] == {}
    assert report["shared"].keys() >= {"kernel", "local_attention", "resample"}
    assert ("attention" in report["shared"]) == (card != "T4")
    assert max(report["shared"].values()) <= CARDS[card][1] * 1024


@pytest.mark.parametrize(("card", "dtype"), [("H100", "bfloat16"), ("RTX 3090", "float32")])
def test_the_widest_heads_and_a_conformer_compile(tmp_path, card, dtype):
    check(card, dtype, ["GLM-4.1V-9B-Thinking", "gemma-4-E2B-it"], tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
@pytest.mark.parametrize("card", CARDS)
def test_every_model_compiles_for_every_card(tmp_path, card, dtype):
    check(card, dtype, MANIFESTS, tmp_path)
