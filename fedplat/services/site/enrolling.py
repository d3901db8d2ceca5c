"""Gives a site its key, and its first file."""

from __future__ import annotations

import json
import tomllib
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import tomli_w

from fedplat.config.toml_files import Document
from fedplat.core.errors import InputError
from fedplat.core.files import write_atomically, write_new
from fedplat.deployment.audit import AuditLog
from fedplat.deployment.certificates import PrivateKey, fingerprint, load_key, new_key, private_pem, public_pem
from fedplat.deployment.invitations import Token
from fedplat.deployment.keys import Credentials
from fedplat.flower.node import enrolment
from fedplat.services.site.run import credentials_of, make_folder
from fedplat.services.site.settings import SiteFile, SitePolicy

_FILE = """\
# A fedplat site. This file alone decides what may leave. A running site follows changes to it.
format = 1
key = {key}
state = {state}
device = "auto"

{data}
[policy]
approve = {approve}  # whether a person must approve each job
min_rows = {policy.min_rows}  # with fewer rows to train on, the site takes no part
min_group = {policy.min_group}  # the fewest rows behind any name, statistic, score or update
sends = {sends}  # "metrics" and "label-counts" may be added
# privacy = {{ epsilon = 4, budget = 10 }}  # take only jobs with differential privacy

[limits]
# hours = ["Mon-Fri 18:00-06:00", "Sat-Sun"]
# threads = 4
# memory_mb = 8000
"""
_NO_DATA = """\
# [data.patients]
# path = "patients.csv"
# columns = ["age", "pressure", "outcome"]
"""


def first_file(path: Path, data: Mapping[str, Path | None], columns: Sequence[str] | str | None, approve: bool) -> str:
    """`data` has each data set's path, or None where its name is the kind of a public one."""
    tables: dict[str, dict[str, object]] = {}
    for name, place in data.items():
        if place is None:
            tables[name] = {"kind": name}
            continue
        place, folder = place.resolve(), path.resolve().parent
        tables[name] = {"path": str(place.relative_to(folder) if place.is_relative_to(folder) else place)}
        if columns is not None and place.suffix.lower() != ".npz":
            tables[name]["columns"] = columns if isinstance(columns, str) else list(columns)
    policy, names = SitePolicy(), {key: f"{path.stem}-{end}" for key, end in (("key", "key.toml"), ("state", "state"))}
    return _FILE.format(
        **{key: tomli_w.dumps({"": name}).partition(" = ")[2].strip() for key, name in names.items()},
        data=tomli_w.dumps({"data": tables}) if tables else _NO_DATA,
        approve=json.dumps(approve),
        policy=policy,
        sends=json.dumps(policy.sends),
    )


def enrol_site(token: Token, path: Path, text: str | None) -> Credentials:
    """`text` is the file to write, unless there is one. It is checked before the token is used."""
    try:
        site = SiteFile.read(path) if text is None else SiteFile.of(_Unwritten(path, text, tomllib.loads(text)))
    except InputError as error:
        raise InputError(f"{error} The token has not been used.") from None
    key_path = Path(str(site.key))
    if text is not None and key_path.exists() and not _next_path(site).exists():
        raise InputError(f"{key_path} exists, and {path} does not. Move that key aside, or name another file.")
    make_folder(site)
    credentials = enrolment.enrol(token, _next_key(site))
    _keep(site, credentials, "enrolled")
    if text is not None:
        write_new(path, text)
    _next_path(site).unlink()
    return credentials


def renew_key(site: SiteFile) -> Credentials:
    """Whenever this is cut short, the key's file holds a key that the hub accepts."""
    before, key = credentials_of(site), _next_key(site)
    enrolment.announce(before, key)
    _keep(site, renewed := replace(before, key=key, reread=None), "renewed")
    _next_path(site).unlink()
    enrolment.announce(renewed, key)
    return renewed


class _Unwritten(Document):
    def place(self, key: str) -> str:
        return "--columns" if key.endswith(".columns") else "--data"


def _next_path(site: SiteFile) -> Path:
    return site.folder / "next-key.pem"


def _next_key(site: SiteFile) -> PrivateKey:
    """It is saved before the hub hears of it, so that a command whose answer was lost can be run again."""
    with suppress(OSError, ValueError):
        return load_key(_next_path(site).read_bytes())
    try:
        make_folder(site)
        write_atomically(_next_path(site), private_pem(key := new_key()), secret=True)
    except OSError as error:
        raise InputError(f"cannot write to {site.folder}: {error.strerror}.") from error
    return key


def _keep(site: SiteFile, credentials: Credentials, event: str) -> None:
    try:
        credentials.write_bundle(Path(str(site.key)))
    except OSError as error:
        raise InputError(f"cannot write {site.key}: {error.strerror}. Mend that, and run the command again.") from error
    AuditLog(site.folder).note(event, hub=str(credentials.server), key=fingerprint(public_pem(credentials.key)))
