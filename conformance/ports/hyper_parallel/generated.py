"""The library's model, from a modeling file that its generator writes."""

import tempfile
from pathlib import Path
from types import ModuleType
from typing import Any

import transformers
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from conformance.ports.hyper_parallel.port import LibraryPort
from hyper_parallel.codegen.files import import_generated, write_folder
from hyper_parallel.distributed.common.options import Options
from hyper_parallel.distributed.common.topology import Topology
from hyper_parallel.models import recipe_for
from hyper_parallel.tools.empty_model import empty_model_of


class GeneratedPort(LibraryPort):
    def __init__(self, recipe: str | None = None) -> None:
        super().__init__(recipe)
        self._files: dict[str, ModuleType] = {}

    def build(self, model: nn.Module, mesh: DeviceMesh, **options: Any) -> nn.Module:
        return self._file_for(model, mesh, options).parallelize(model, mesh, **options)

    def build_from_folder(self, folder: Path, mesh: DeviceMesh, **options: Any) -> nn.Module:
        model = empty_model_of(transformers.AutoConfig.from_pretrained(folder))
        return self._file_for(model, mesh, options).from_pretrained(folder, mesh, **options)

    def _file_for(self, model: Any, mesh: DeviceMesh, options: dict[str, Any]) -> ModuleType:
        """The file depends on the kinds of modules and the axes in use. An inferred one also on sizes."""
        sizes = Options(**options).sizes(Topology(mesh))
        kinds = [(name, type(module)) for name, module in model.named_modules()]
        key = repr((kinds, [axis for axis, size in sizes.items() if size > 1]))
        if self._recipe is None and recipe_for(model.config) is None:
            key += repr((sizes, model.config.to_json_string()))
        if key not in self._files:
            with tempfile.TemporaryDirectory(prefix="conformance-") as folder:
                write_folder(Path(folder), model, Path(self._recipe) if self._recipe else None, sizes)
                self._files[key] = import_generated(Path(folder))
        return self._files[key]
