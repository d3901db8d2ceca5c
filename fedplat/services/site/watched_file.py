"""A running site follows its file, so that a change of policy takes effect within seconds."""

from __future__ import annotations

import logging
import threading
from pathlib import Path

from fedplat.core import extras
from fedplat.core.errors import InputError
from fedplat.services.site.settings import SiteFile

events = logging.getLogger("fedplat.events")
#: A running site keeps these as they were when it started.
_FIXED = ("hub", "key", "state", "metrics")


def _read(path: Path) -> SiteFile:
    site = SiteFile.read(path)
    if site.policy.privacy:
        extras.require(f"{path}: policy.privacy", "privacy", "dp_accounting")
    return site


class WatchedFile:
    def __init__(self, path: Path) -> None:
        self.path, self._lock = path, threading.Lock()
        self.version = self._version()
        #: As it was when it last had no error.
        self.site = _read(path)
        self._error: str | None = None

    def _version(self) -> object:
        try:
            found = self.path.stat()
        except OSError:
            return None
        return found.st_mtime_ns, found.st_size, found.st_ino

    def current(self) -> SiteFile | None:
        """None while it has an error. The edit may have been meant to forbid something, so the site then waits."""
        with self._lock:
            if (version := self._version()) != self.version or self._error:
                self._reread(version)
            return None if self._error else self.site

    def _reread(self, version: object) -> None:
        try:
            site = _read(self.path)
        except InputError as error:
            if str(error) != self._error:
                events.error("%s The site takes no work until that is mended.", error)
            self.version, self._error = (version, "has an error"), str(error)
            return
        if changed := [key for key in _FIXED if getattr(site, key) != getattr(self.site, key)]:
            events.warning("A change to %s takes effect when the site is started again.", " or ".join(changed))
        self.site = site.model_copy(update={key: getattr(self.site, key) for key in _FIXED})
        self.version, self._error = version, None
        events.info("Read %s again.", self.path)
