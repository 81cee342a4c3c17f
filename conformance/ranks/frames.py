"""Which frames of a stack a finding passes over, on its way out to a line that its reader can change."""

import functools
import importlib.util
import sys
import sysconfig
from pathlib import Path

# Not imported, since the pytest process reads stacks too.
_TORCH = importlib.util.find_spec("torch")
_TORCH_FOLDER = Path(_TORCH.origin if _TORCH and _TORCH.origin else "torch/__init__.py").parent
_PYTHONS_FOLDER = Path(sysconfig.get_path("stdlib"))


@functools.cache
def is_torchs_or_pythons(filename: str) -> bool:
    path = Path(filename)
    if path.is_relative_to(_TORCH_FOLDER) or filename.startswith("<frozen"):
        return True
    # By name, since site-packages may lie in that folder too.
    inside = path.relative_to(_PYTHONS_FOLDER).parts if path.is_relative_to(_PYTHONS_FOLDER) else ("",)
    return inside[0].removesuffix(".py") in sys.stdlib_module_names
