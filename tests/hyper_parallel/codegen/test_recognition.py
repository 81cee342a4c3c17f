import importlib
import sys
import textwrap

import pytest

from hyper_parallel.codegen.inline import recognition
from hyper_parallel.codegen.inline.recognition import (
    ReplacementArgument,
    ReplacementTarget,
    replacement_target,
)
from hyper_parallel.distributed.expert_parallel.archetypes import moe_archetypes

PARTS = """
SCALE = 2
def kernel(): ...
def Make(module): ...
class Fused:
    def __init__(self, module=None, width=1, **more): ...
    class Inner: ...
    @classmethod
    def Of(cls, module): ...
"""
HEAD = """
import functools
import pkg.parts
import pkg.parts as p
from . import parts
from .parts import SCALE, Fused, Fused as Renamed, Make, kernel
Other = Fused
class Own: ...
def decorated(function):
    return functools.wraps(function)(lambda **given: function(**given))
"""


@pytest.fixture
def read(tmp_path, monkeypatch):
    def target(body):
        (tmp_path / "pkg").mkdir()
        factory = f"@decorated\ndef factory(module, eps, **more):\n{textwrap.indent(body, '    ')}"
        for name, text in {
            "__init__": "",
            "parts": PARTS,
            "late": "1 / 0",
            "factories": HEAD + factory,
        }.items():
            (tmp_path / "pkg" / f"{name}.py").write_text(text)
        monkeypatch.syspath_prepend(tmp_path)
        return replacement_target(importlib.import_module("pkg.factories").factory)

    yield target
    for name in [name for name in sys.modules if name.partition(".")[0] == "pkg"]:
        del sys.modules[name]


@pytest.mark.parametrize(
    "body",
    [
        "return Fused(module=module)",
        "return Fused(module)",
        "return Renamed(module=module)",
        "return Other(module=module)",
        "return parts.Fused(module=module)",
        "return p.Fused(module=module)",
        "return pkg.parts.Fused(module=module)",
        "from .parts import Fused as Own\nreturn Own(module=module)",
        "made: object = Fused(module=module)\nOwn()\nreturn made",
        "if not eps:\n    raise ValueError(Own())\ndef helper():\n    return Own()\nreturn Fused(module)",
        "if eps:\n    return Fused(module=module)\nreturn Renamed(module=module)",
    ],
)
def test_the_returned_class_is_found_however_it_is_named(read, body):
    assert read(body) == ReplacementTarget("Fused", "pkg.parts", wraps_source=True)


@pytest.mark.parametrize(
    "body",
    [
        "return Fused.Of(module)",
        "return Fused.Inner()",
        "return Make(module)",
        "return module",
        "return module.Fused()",
        "return Fused(module).eval()",
        "Fused(module)",
        "class Fused: ...\nreturn Fused()",
        "made = Fused()\nmade = Own()\nreturn made",
        "if eps:\n    return module\nreturn Fused(module)",
        "from .late import Lazy\nreturn Lazy.of(module)",
        "from .late import make\nreturn make(module)",
        "a = b.c\nb = a.d\nreturn a()",
    ],
)
def test_anything_but_one_direct_call_is_not_read(read, body):
    assert read(body) is None


def test_an_import_inside_the_factory_is_not_run(read):
    target = read("from .late import Lazy as L, entry, SIZE\nreturn L(3, size=SIZE, run=entry)")
    arguments = (ReplacementArgument("0", "3"), *map(ReplacementArgument, ("size", "run"), ("SIZE", "entry")))
    assert target == ReplacementTarget("Lazy", "pkg.late", False, arguments, "entry")


def test_arguments_are_source_or_parameters(read):
    target = read("return Fused(module.inner, module.w[0]*2, eps=eps, scale=SCALE, run=kernel, **more)")
    assert [(each.name, each.value) for each in target.arguments] == [
        ("module", "module.inner"),
        ("width", "module.w[0] * 2"),
        ("eps", None),
        ("scale", "SCALE"),
        ("run", "kernel"),
        ("**", None),
    ]
    assert (target.wraps_source, target.interface) == (False, "kernel")


def test_a_parameter_that_is_set_anew_is_no_longer_the_source(read):
    target = read("module = module.inner\nreturn Own(module=module)")
    assert target == ReplacementTarget(
        "Own", "pkg.factories", False, (ReplacementArgument("module", "module"),)
    )


def test_no_source_is_no_target():
    assert [replacement_target(each) for each in (len, dict, eval("lambda: dict()"))] == [None] * 3


def test_dotted_paths():
    inside = "hyper_parallel.models.qwen3.adapter.build"
    beside = "hyper_parallel.models.qwen3.adapters"
    paths = [inside, beside, f"my.{inside}", "", None]
    assert list(map(recognition.class_name_of, paths)) == ["build", "adapters", "build", None, None]
    assert list(map(recognition.family_from_target, paths)) == ["qwen3", "qwen3", None, None, None]
    assert list(map(recognition.adapter_path_parts, paths)) == [True, False, False, False, False]
    for archetype in moe_archetypes().values():
        assert recognition.archetype_for_factory(archetype.compute_factory) is archetype
    assert recognition.archetype_for_factory(inside) is None
