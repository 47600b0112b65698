"""The recipes of docs/guides/masks.md run, and its pictures are theirs."""

import runpy
from functools import partial
from pathlib import Path

import pytest
from flex_helpers import our_flex, plain_flex
from torch_helpers import Maker

from oprkit.handle.device import CPU

SCRIPT = runpy.run_path(str(Path(__file__).parents[2] / "docs" / "mask_pictures.py"))
RECIPES = SCRIPT["recipes"]()


def test_every_picture_has_a_recipe():
    assert set(RECIPES) == set(SCRIPT["GUIDE"].with_suffix("").iterdir())


@pytest.mark.parametrize("path", RECIPES, ids=lambda path: path.stem)
def test_a_recipe_runs_and_its_picture_is_current(path):
    make, functions = Maker(CPU), RECIPES[path]
    inputs = [make(1, 1, SCRIPT["TOKENS"], 16) for _ in "qkv"]
    make.assert_same_function(partial(our_flex, **functions), partial(plain_flex, **functions), *inputs)
    assert path.read_text() == SCRIPT["picture"](**functions), "run python docs/mask_pictures.py"
