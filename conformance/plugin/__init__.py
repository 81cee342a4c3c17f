"""The pytest entry point. It loads in every run, and does nothing without an --hp-* option."""

import os
from collections.abc import Generator
from dataclasses import replace
from itertools import pairwise

import pytest

from conformance.plugin import hookspecs
from conformance.plugin.options import add_options, is_asked_for, with_values_attached


def pytest_addhooks(pluginmanager: pytest.PytestPluginManager) -> None:
    pluginmanager.add_hookspecs(hookspecs)


def pytest_addoption(parser: pytest.Parser) -> None:
    add_options(parser)


@pytest.hookimpl(tryfirst=True)
def pytest_cmdline_main(config: pytest.Config) -> int | None:
    # pytest picks its root folder and ini file before it knows our options, and takes a path after one
    # for a test's. The project's ini file would be passed over without a word.
    typed = config.invocation_params
    attached = with_values_attached(typed.args)
    values = (word for flag, word in pairwise(typed.args) if f"{flag}={word}" in attached)
    if config.rootpath != typed.dir and any(map(os.path.exists, values)):
        return pytest.main(attached, list(typed.plugins or ()))
    # xdist's workers parse these anew, and by then the run has made its report's folder.
    config.invocation_params = replace(typed, args=tuple(attached))
    if not config.getoption("hp_list"):
        return None
    from conformance.plugin.listing import listing
    from conformance.plugin.settings.request import Request

    print(listing(Request.of(config)))
    return 0


@pytest.hookimpl(wrapper=True, optionalhook=True)
def pytest_xdist_auto_num_workers(config: pytest.Config) -> Generator[None, int, int]:
    cores = yield
    if not is_asked_for(config):
        return cores
    from conformance.plugin.workers import workers_for

    return workers_for(config, cores)


def pytest_configure(config: pytest.Config) -> None:
    if is_asked_for(config) and not config.getoption("help"):
        from conformance.plugin.session import start

        start(config)
