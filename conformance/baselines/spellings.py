"""The ways to write one port or one case. Stored files go on matching when a command spells it otherwise."""

import contextlib
import os
import re
import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from conformance.checks import CHECKS
from conformance.families.subject import Family
from conformance.plan.cases import PortSpec
from conformance.plan.conditions import find_variant
from conformance.plan.meshes import parse_mesh
from conformance.ports.built_in import LIBRARY_PORT
from conformance.text import encodable, find_name

# Its parts may hold `*`, as in a known-failure list.
ID = re.compile(
    r"(?P<family>[^\s=]+)-(?P<variant>[^\s=-]+)-(?P<mesh>\w+=\d+(?:,\w+=\d+)*|\*)-(?P<check>[\w*]+)"
    r"(?:-(?P<port>.+))?"
)


def port_spellings(target: str, folders: Sequence[Path]) -> tuple[str, ...]:
    """As a file and as a module, from each of `folders`. The first is where the port was named."""
    source, _, name = target.rpartition(":")
    roots = [*folders, *(Path(each).resolve() for each in sys.path)]
    if not source or not (file := Path(source) if source.endswith(".py") else _file_of(source, roots)):
        return (target,)
    sources = [source, str(file)]
    for folder in folders:
        relative = os.path.relpath(file, folder)
        here = folders[0] / relative
        if not here.exists() or here.samefile(file):  # or else it is another port's name
            sources += [relative, f"./{relative}"]
    for root in filter(file.is_relative_to, roots):
        module = ".".join(file.relative_to(root).with_suffix("").parts).removesuffix(".__init__")
        if _file_of(module, roots) == file:
            sources.append(module)
    return tuple(dict.fromkeys(f"{each}:{name}" for each in sources))


def _file_of(module: str, roots: Iterable[Path]) -> Path | None:
    """Without importing it, which would run the port's code in this process."""
    stem = module.replace(".", "/")
    files = (root / name for root in roots for name in (f"{stem}/__init__.py", f"{stem}.py"))
    return next((file.resolve() for file in files if os.path.isfile(file)), None)  # noqa: PTH113


@dataclass(frozen=True)
class Speller:
    """Rewrites a stored id, or a pattern for ids, as this run writes it. The options allow as much."""

    families: Sequence[Family]
    ports: Sequence[PortSpec]

    def ids_for(self, written: str) -> set[str]:
        """Several, if the run names one port twice."""
        if not (found := ID.fullmatch(written)):
            return {written, *self._with_our_ports(written)}
        head = "-".join(self._names(*found.group("family", "variant", "mesh", "check")))
        # After a `*`, a pattern without a port would cover every port.
        if not found["port"] or (found["port"] == LIBRARY_PORT and "*" not in found["check"]):
            return {head}
        return {f"{head}-{port}" for port in self._our_names(found["port"]) or [found["port"]]}

    def _names(self, family: str, variant: str, mesh: str, check: str) -> list[str]:
        ours = {each.name: each for each in self.families}
        if name := find_name(family, ours):
            family = name
            variant = found.name if (found := find_variant(ours[name], variant)) else variant
        with contextlib.suppress(ValueError):
            mesh = str(parse_mesh(mesh))
        return [family, variant, mesh, find_name(check, CHECKS) or check]

    def _with_our_ports(self, pattern: str) -> Iterable[str]:
        for start in (found.end() for found in re.finditer(r"[-*]", pattern)):
            head = pattern[:start].removesuffix("-")
            yield from (f"{head}-{port}" for port in self._our_names(pattern[start:]))

    def _our_names(self, written: str) -> list[str]:
        return [
            encodable(port.as_typed)
            for port in self.ports
            if _plain(written) in map(_plain, map(encodable, (port.as_typed, *port.spellings)))
        ]


def _plain(spec: str) -> str:
    return os.path.normpath(os.path.expanduser(spec))  # noqa: PTH111
