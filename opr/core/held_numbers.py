"""Settings that hold run-time numbers beside a structure. Calls that differ only in those numbers share a class."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from typing import Any

from .call import Site

Settings = tuple[Any, ...]


def take_numbers(site: Site, settings: Settings) -> tuple[Settings, tuple[Any, ...]]:
    """The settings without the numbers that they hold, and those in a row."""
    held: tuple[Any, ...] = ()
    for index in site.holders:
        if numbers := getattr(settings[index], "numbers", None):
            settings = (*settings[:index], replace(settings[index], numbers=()), *settings[index + 1 :])
            held += numbers
    return settings, held


def put_numbers(site: Site, settings: Settings, originals: Settings, held: Iterator[Any]) -> Settings:
    """Give each setting as many of the numbers as its original has."""
    filled = list(settings)
    for index in site.holders:
        if numbers := getattr(originals[index], "numbers", None):
            filled[index] = replace(settings[index], numbers=tuple(islice(held, len(numbers))))
    return tuple(filled)
