"""The pytest entry point. It loads in every run, and does nothing without an --hp-* option."""

import pytest

from conformance.plugin import hookspecs
from conformance.plugin.options import add_options, is_asked_for


def pytest_addhooks(pluginmanager: pytest.PytestPluginManager) -> None:
    pluginmanager.add_hookspecs(hookspecs)


def pytest_addoption(parser: pytest.Parser) -> None:
    add_options(parser)


@pytest.hookimpl(tryfirst=True)
def pytest_cmdline_main(config: pytest.Config) -> int | None:
    if not config.getoption("hp_list"):
        return None
    from conformance.plugin.listing import listing
    from conformance.plugin.request import Request

    print(listing(Request.of(config)))
    return 0


def pytest_configure(config: pytest.Config) -> None:
    if is_asked_for(config) and not config.getoption("help"):
        from conformance.plugin.session import start

        start(config)
