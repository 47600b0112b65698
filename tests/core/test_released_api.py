"""Programs written against a release keep working."""

from pathlib import Path

import pytest
import yaml
from api_surface import RULES, Surface, takes_every_call

RELEASED = yaml.safe_load((Path(__file__).parent / "formats" / "api-0.1.0.yaml").read_text())


@pytest.fixture(scope="module")
def present():
    return Surface().as_dict()


@pytest.mark.parametrize("rule", RULES)
def test_nothing_released_is_removed_or_changed(present, rule):
    broken = [
        f"{name} was {old}, and is {present[rule].get(name, 'gone')}"
        for name, old in RELEASED[rule].items()
        if name not in present[rule] or not RULES[rule](old, present[rule][name])
    ]
    assert not broken, "\n".join(broken)


@pytest.mark.parametrize(
    ("old", "new", "is_compatible"),
    [
        ("a b=1", "a b=1 * c=2", True),
        ("a b=1", "a b=1 c=2", True),
        ("a b", "a b=1", True),
        ("a / b", "renamed b", True),
        ("a * b=1 c=2", "a * c=2 b=1", True),
        ("a * b=1", "a b=1", True),
        ("a b=1", "a c=2 b=1", False),
        ("a b", "b a", False),
        ("a b=1", "a b=2", False),
        ("a b=1", "a b", False),
        ("a b=1", "a * b=1", False),
        ("a b", "a / b", False),
        ("a b=1", "a", False),
        ("a", "a b", False),
        ("a", "a * b", False),
        ("a * b=1", "a * c=1", False),
        ("a *rest", "a b=1 *rest", False),
        ("a *rest", "a", False),
        ("a **others", "a", False),
    ],
)
def test_only_changes_that_break_no_call_are_allowed(old, new, is_compatible):
    assert takes_every_call(old.split(), new.split()) == is_compatible
