"""Finds an object from `package.module:name` or `path/file.py:name`."""

import functools
import importlib
import importlib.util
import inspect
import sys
from pathlib import Path
from types import ModuleType
from typing import Any


def load_object(target: str) -> Any:
    source, _, name = target.rpartition(":")
    if str(Path.cwd()) not in sys.path:  # the `pytest` script, unlike `python -m pytest`, leaves it out
        sys.path.append(str(Path.cwd()))
    module = _import_file(Path(source)) if source.endswith(".py") else importlib.import_module(source)
    return functools.reduce(getattr, name.split("."), module)


@functools.cache
def _import_file(path: Path) -> ModuleType:
    """Under its package's name, if it has one, so that its relative imports work."""
    root = next(folder for folder in path.parents if not (folder / "__init__.py").exists())
    sys.path.insert(0, str(root))
    name = ".".join(path.relative_to(root).with_suffix("").parts)
    if root != path.parent:
        return importlib.import_module(name)
    if name in sys.modules:  # a user's types.py, or a second ports.py
        if getattr(sys.modules[name], "__file__", None) == str(path):
            return sys.modules[name]
        name = f"{name}_{len(sys.modules)}"
    spec = importlib.util.spec_from_file_location(name, path)
    if spec is None or spec.loader is None:
        raise ImportError(f"{path} is no Python source")
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def target_of(definition: Any) -> str:
    """What `load_object` needs to find a function or a class again, in another process."""
    name = getattr(definition, "__qualname__", "<unnamed>")
    source = None if "<" in name else inspect.getsourcefile(inspect.unwrap(definition))
    if source is None or not Path(source).is_file():
        raise ValueError(
            f"{definition!r} can't be imported by the ranks; define it at the top level of a file"
        )
    return f"{Path(source).resolve()}:{name}"
