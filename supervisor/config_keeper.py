"""The last good config outlasts a refused reload, and a restart after one."""

import asyncio
import sys
from collections.abc import Mapping
from typing import Any, NamedTuple

from devwarden.proto.settings import Paths
from devwarden.proto.text import printable
from devwarden.supervisor.config.load import (
    Config,
    ConfigError,
    ConfigFiles,
    read,
    rebuild,
    salvage_paths,
)
from devwarden.supervisor.system.disk import SerialThread, done_within
from devwarden.supervisor.system.problems import Problems
from devwarden.supervisor.system.state_files import StateFile
from devwarden.supervisor.system.state_folder import LIMIT, SLOW

# Seconds that a reload waits for the config files.
READ_LIMIT = 10.0


class Start(NamedTuple):
    """The daemon starts on this config."""

    flags: Mapping[str, Any]
    config: Config
    # Why the files as they are now were refused. Empty: `config` is theirs.
    refusal: str


def config_file(paths: Paths, problems: Problems) -> StateFile[ConfigFiles]:
    return StateFile(paths, "config.json", ConfigFiles, problems)


def last_good(flags: Mapping[str, Any], refusal: ConfigError) -> Config:
    """For a start on files that are refused. With no last good config, raise the refusal."""

    async def stored() -> ConfigFiles | None:
        file = config_file(salvage_paths(flags), Problems())
        if not await done_within(SLOW, file.reading) and not file.has_copy:
            waiting = f"waiting up to {LIMIT:g} s for the last good config, {file.path}"
            print(f"devwarden: {printable(waiting)}", file=sys.stderr, flush=True)
            if not await done_within(LIMIT, file.reading):
                raise ConfigError(f"{refusal}; and the disk does not answer for {file.path}")
        return file.initial()

    files = asyncio.new_event_loop().run_until_complete(stored())
    if not (files and (config := rebuild(files, flags))):
        raise refusal
    return config


class ConfigKeeper:
    """The keeper has the settings in force, stores their files, and reports refused files."""

    def __init__(self, start: Start, file: StateFile[ConfigFiles], problems: Problems) -> None:
        self.settings = start.config.settings
        self._flags = start.flags
        self._file = file
        self._problems = problems
        self._stored = file.initial()
        self._thread = SerialThread("config")
        self._accept(start.config)
        if start.refusal:
            self._refuse(f"started on the last good config; this one is refused: {start.refusal}")

    @property
    def refused(self) -> bool:
        return any(problem.kind == "config" for problem in self._problems.all())

    async def reload(self) -> None:
        """Raise ConfigError if the files are refused."""
        try:
            reading = self._thread.run(read, self._flags)
            if not await done_within(READ_LIMIT, reading):
                reading.cancel()
                raise ConfigError(f"its files could not be read within {READ_LIMIT:g} s")
            if reading.result().settings.paths != self.settings.paths:
                raise ConfigError("[paths] changes only with a restart")
        except ConfigError as error:
            self._refuse(refusal := f"reload refused, nothing changed: {error}")
            raise ConfigError(refusal) from None
        self._accept(reading.result())

    def _accept(self, config: Config) -> None:
        self.settings = config.settings
        self._problems.clear("config")
        if config.files != self._stored:
            self._stored = config.files
            self._file.save_soon(config.files)

    def _refuse(self, why: str) -> None:
        self._problems.clear("config")  # So that each refusal is logged, even for the same reason.
        self._problems.set("config", "config", [why])
