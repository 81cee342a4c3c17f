"""A temporary folder that goes with its owner's process, however that ends."""

import shutil
import subprocess
import tempfile
from pathlib import Path

# Nothing is written to its stdin, which closes when the owner ends.
_REMOVER = 'trap "" HUP INT TERM; read -r line; rm -rf -- "$1"'


class ScratchFolder:
    def __init__(self, prefix: str, parent: str | None = None) -> None:
        self.path = Path(tempfile.mkdtemp(prefix=prefix, dir=parent)).absolute()
        self._remover = subprocess.Popen(
            ["/bin/sh", "-c", _REMOVER, "sh", self.path],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )

    def close(self) -> None:
        shutil.rmtree(self.path, ignore_errors=True)
        # A fork of the owner may hold its stdin open.
        self._remover.kill()
        self._remover.communicate()
