"""One module for each format of records. Every command that takes records reads them all.

A module lists what it reads in `FORMATS`, and is found by that alone.
"""

import functools
import importlib
import pkgutil

from tfshards._sources.records.reading import Format


@functools.cache
def by_name() -> dict[str, Format]:
    names = (f"{__name__}.{each.name}" for each in pkgutil.iter_modules(__path__))
    return {each.name: each for name in names for each in importlib.import_module(name).FORMATS}
