"""What the user asked for, as text: from pytest's options, or from a call of `assert_conforms`."""

from dataclasses import dataclass, field
from pathlib import Path

import pytest

from conformance.families.registry import registered_families
from conformance.families.subject import Family
from conformance.plugin.options import (
    FAIL_STALE,
    FAMILY,
    MODEL,
    OPTIONS,
    PASSING_UPDATE,
    SHRINK,
    TRUST_REMOTE_CODE,
    Option,
)
from conformance.plugin.settings.ini import ini_value, refuse_misspelt_keys


@dataclass(frozen=True)
class Request:
    """`typed` wins over `defaults`. Paths in each start at its own folder."""

    typed: dict[Option, list[str]]
    folder: Path
    users_families: list[Family]
    strict: bool = False
    defaults: dict[Option, list[str]] = field(default_factory=dict)
    defaults_folder: Path = Path()
    fails_stale: bool = False
    updates_passing: bool = False
    trusts_remote_code: bool = False

    @classmethod
    def of(cls, config: pytest.Config) -> "Request":
        refuse_misspelt_keys(config)
        ini = {option: value for option in OPTIONS if (value := ini_value(config, option.ini))}
        try:
            families = registered_families(config.hook.pytest_hp_families(config=config))
        except ValueError as error:
            raise pytest.UsageError(str(error)) from None
        typed = {option: config.getoption(option.flag) for option in OPTIONS if config.getoption(option.flag)}
        # A model on the command line takes the place of the ini file's, and is not the one that it trusts.
        names_a_model = SHRINK in typed or MODEL in typed
        if names_a_model:
            ini.pop(MODEL, None)
        if names_a_model or FAMILY in typed:
            ini.pop(SHRINK, None)
        ini_trusts = ini_value(config, "hp_trust_remote_code") and not names_a_model
        return cls(
            typed=typed,
            folder=config.invocation_params.dir,
            users_families=families,
            strict=config.getoption("--hp-strict") or ini_value(config, "hp_strict"),
            defaults={option: [value] if isinstance(value, str) else value for option, value in ini.items()},
            defaults_folder=config.inipath.parent if config.inipath else config.invocation_params.dir,
            fails_stale=config.getoption(FAIL_STALE) or ini_value(config, "hp_fail_stale"),
            updates_passing=config.getoption(PASSING_UPDATE),
            trusts_remote_code=config.getoption(TRUST_REMOTE_CODE) or ini_trusts,
        )

    def values(self, option: Option) -> list[str]:
        return self.typed.get(option) or self.defaults.get(option, [])

    def value(self, option: Option) -> str | None:
        return next(reversed(self.values(option)), None)

    def names(self, option: Option) -> list[str]:
        return [name.strip() for value in self.values(option) for name in value.split(",")]

    def path(self, option: Option, text: str) -> Path:
        return (
            (self.folder if option in self.typed else self.defaults_folder) / Path(text).expanduser()
        ).resolve()
