"""The manual's code blocks, run as they are written."""

import os
import re
import subprocess
import sysconfig

from tests.running import ROOT, environment
from tests.warm_server import lend


def blocks(page, language):
    text = (ROOT / ("README.md" if page == "README" else f"docs/{page}.md")).read_text()
    return re.findall(rf"^```{language}\n(.*?)^```", text, re.MULTILINE | re.DOTALL)


def run_python(page, number=0, /, **names):
    """`names` are what the page takes for granted. Returns them, and what the block has defined."""
    exec(compile(blocks(page, "python")[number], f"{page}.md, block {number}", "exec"), names)
    return names


def promised_error(page, number):
    """The comment that ends a block, as one line."""
    return " ".join(re.findall(r"^# (.+)", blocks(page, "python")[number], re.MULTILINE))


def run_shell(script, folder):
    """Any pytest in it judges one case."""
    variables = environment(
        PATH=os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]]),
        PYTEST_ADDOPTS="--hp-variant base --hp-mesh tp=2 --hp-check backward",
    )
    how = {"env": variables} if re.search(r" -n |--hp-cov|torchrun", script) else lend(variables)
    ended = subprocess.run(["sh", "-ec", script], cwd=folder, capture_output=True, text=True, **how)
    return ended.returncode, ended.stdout + ended.stderr
