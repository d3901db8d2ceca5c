"""A site's file: its hub, its data sets, and its policy. Nothing that a hub sends can widen what it allows."""

from __future__ import annotations

import datetime
import re
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, field_validator, model_validator

from fedplat.config.merge import TABLE_SUFFIXES
from fedplat.config.tags import has_tag
from fedplat.config.toml_files import Document, located, validate
from fedplat.core import hub_names, provenance, usercode
from fedplat.core.errors import InputError, suggest
from fedplat.core.settings import FILE_FORMAT, Format, Settings, Tag, bad_key
from fedplat.data.file_sources import Files
from fedplat.data.registry import SOURCES
from fedplat.data.sources import FromPython
from fedplat.data.tables.settings import Name
from fedplat.deployment.address import Address
from fedplat.services.site.hours import Window

Release = Literal["updates", "statistics", "scores", "metrics", "label-counts"]
ALL_COLUMNS = "all"
FILE_KINDS = [kind for kind, source in SOURCES.kinds.items() if issubclass(source, Files)]
PUBLIC_KINDS = [kind for kind, source in SOURCES.kinds.items() if not issubclass(source, Files | FromPython)]


def _columns(given: object) -> object:
    is_listed = isinstance(given, list) and given and all(type(name) in (str, int) for name in given)
    if not (is_listed or given in (None, ALL_COLUMNS)):
        raise bad_key("", f'found {given!r:.60}, but it should be a list of the columns\' names, or "all".')
    return given


class DataSet(Settings):
    """One data set of a site. It has a `path`, a `loader`, or the `kind` of a public data set."""

    path: str | None = Field(None, min_length=1, description="the site's own file or folder")
    kind: str | None = Field(None, description="as data.kind; none: table or npz, by the path's suffix")
    loader: str | None = Field(None, description="file.py:name of a function that returns the site's samples")
    columns: Annotated[list[Name] | Literal["all"] | None, BeforeValidator(_columns)] = Field(
        None, description="the columns of a table that a job may use, its label among them; or all"
    )
    read: dict[str, Any] = Field({}, description="how the file is laid out, as in [data]: encoding, sheet and the like")

    @model_validator(mode="before")
    @classmethod
    def _kind_by_suffix(cls, table: Any) -> Any:
        if not (isinstance(table, dict) and "kind" not in table and isinstance(path := table.get("path"), str)):
            return table
        kind = "table" if path.lower().endswith(TABLE_SUFFIXES) else "npz" if path.lower().endswith(".npz") else None
        return table | {"kind": kind}

    @model_validator(mode="after")
    def _is_one_thing(self) -> DataSet:
        if self.loader is not None:
            if self.model_fields_set != {"loader"} or not usercode.is_reference(self.loader):
                raise bad_key("loader", "it should be file.py:name or module:name, with no other key beside it.")
            return self
        if self.kind not in (*FILE_KINDS, *PUBLIC_KINDS):
            problem = "it is missing." if self.kind is None else f"unknown kind {self.kind!r}."
            raise bad_key("kind", f"{problem} {suggest(self.kind or '', FILE_KINDS + PUBLIC_KINDS * (not self.path))}")
        fields = SOURCES.kinds[self.kind].model_fields
        if (self.path is None and not self.is_public) or (self.path is not None and "path" not in fields):
            raise bad_key("path", f"the kind {self.kind} {'takes none' if self.path else 'needs one'}.")
        is_table = self.kind == "table" or (self.kind == "text" and str(self.path).lower().endswith(TABLE_SUFFIXES))
        if is_table == (self.columns is None):
            raise bad_key(
                "columns", 'list those that a job may use, or write "all".' if is_table else "it is no table."
            )
        own = [key for key in fields if key == "missing" or has_tag(f"data.{key}", Tag.SITES_OWN)]
        own = [key for key in own if key not in ("path", "test_path", "preprocessing")]
        for key in self.read.keys() - own:
            raise bad_key(f"read.{key}", f"unknown key for the kind {self.kind}. {suggest(key, own)}")
        return self

    @property
    def is_public(self) -> bool:
        return self.kind in PUBLIC_KINDS


class SitePrivacy(Settings):
    """With this table, the site takes only jobs that train with differential privacy."""

    unit: Literal["client", "record"] = Field("client", description="the privacy.unit that a job must have")
    epsilon: float = Field(gt=0, description="the most that one job may cost")
    budget: float | None = Field(None, gt=0, description="the most that all jobs may cost together; none: epsilon")
    delta: float = Field(1e-5, ge=1e-30, lt=1, description="the delta at which both are reckoned")

    @property
    def total(self) -> float:
        return self.budget or self.epsilon


class SitePolicy(Settings):
    """What a job may do."""

    approve: bool = Field(True, description="a person must approve each job")
    min_rows: int = Field(20, ge=1, description="the fewest rows to train on with which the site takes part")
    min_group: int = Field(10, ge=1, description="the fewest rows behind any name, statistic, score or update")
    sends: list[Release] = Field(["updates", "statistics", "scores"], description="what may leave the site")
    secure: bool = Field(False, description="take only jobs with secure aggregation")
    min_sites: int = Field(3, ge=2, description="the fewest sites in a secure sum that it joins")
    planned: bool = Field(False, description="with secure: take jobs in which the hub sets each site's rate and weight")
    privacy: SitePrivacy | None = None


class Limits(Settings):
    """What a job may take of the machine."""

    hours: Annotated[list[str] | None, BeforeValidator(lambda given: [given] if isinstance(given, str) else given)] = (
        Field(None, description='when it works, as in ["Mon-Fri 18:00-06:00", "Sat-Sun"]; none: at any time')
    )
    threads: int | None = Field(None, ge=1, le=4096, description="PyTorch's threads; none: half of the cores")
    memory_mb: float | None = Field(None, ge=1, description="a job's process is ended above it; none: half the memory")

    @field_validator("hours")
    @classmethod
    def _are_windows(cls, hours: list[str] | None) -> list[str] | None:
        for text in hours or ():
            try:
                Window.parse(text)
            except ValueError:
                raise bad_key("", f'found {text!r}. Write days, times or both, as in "Mon-Fri 18:00-06:00".') from None
        return hours

    def are_open(self) -> bool:
        now = datetime.datetime.now()
        return self.hours is None or any(Window.parse(text).holds(now) for text in self.hours)

    @property
    def most_threads(self) -> int:
        return self.threads or max(provenance.cores() // 2, 1)

    @property
    def most_bytes(self) -> float:
        return 1e6 * self.memory_mb if self.memory_mb else provenance.memory_bytes() / 2


class Installed(Settings):
    """Code or a pretrained model that a job may name. `fedplat allow` adds one."""

    name: str = Field(min_length=1, description="file.py:name, module:name, hf: and a folder, or a file of weights")
    sha256: str = Field(pattern="^[0-9a-f]{64}$", description="its hash, by which a job names it")


class SiteFile(Settings):
    """The top of a site's file. Its paths are relative to the file."""

    format: Format = FILE_FORMAT
    hub: str | None = Field(None, description="the hub's address; none: the one in the key's file")
    key: str | None = Field(None, description="its key from `fedplat enrol`, or a bundle; none: NAME-key.toml")
    state: str | None = Field(None, description="the folder for its audit log, budget and jobs; none: NAME-state")
    identity: str | None = Field(None, description="for secure aggregation: its key from `fedplat identity`")
    roster: str | None = Field(None, description="for secure aggregation: the file that lists all the sites' keys")
    device: str = Field("auto", description="auto, cpu, cuda, cuda:N or mps")
    metrics: str | int | None = Field(
        None, description="HOST:PORT for Prometheus, or a port on loopback; none: no port"
    )
    data: dict[str, DataSet] = Field({}, description="its data sets, by the names that jobs use")
    policy: SitePolicy = SitePolicy()
    limits: Limits = Limits()
    installed: list[Installed] = Field([], description="the code and pretrained models that a job may name")

    @model_validator(mode="after")
    def _has_addresses(self) -> SiteFile:
        for key, address in (("hub", self.hub), ("metrics", self.metrics)):
            try:
                address is None or Address.parse(str(address), key)
            except InputError as error:
                raise bad_key(key, str(error).removeprefix(f"{key}: ")) from None
        if not re.fullmatch(r"auto|cpu|mps|cuda(:\d+)?", self.device):
            raise bad_key("device", f"found {self.device!r}. Choose from: auto, cpu, cuda, cuda:N, mps.")
        return self

    @classmethod
    def read(cls, path: Path) -> SiteFile:
        return cls.of(Document.read(path))

    @classmethod
    def of(cls, document: Document) -> SiteFile:
        """With every path made absolute."""
        if "authority" in document.table:
            raise InputError(f"{document.path} holds a key. Name the site's file, which names this one.")
        site, folder = validate(cls, document.table, document.place), document.path.resolve().parent
        try:
            data = {name: _placed(own, folder, f"data.{name}", document) for name, own in site.data.items()}
            installed = [own.model_copy(update={"name": relocated(own.name, folder)}) for own in site.installed]
            secrecy = {name: _absolute(own, folder) for name in ("identity", "roster") if (own := getattr(site, name))}
            key = _absolute(site.key or f"{document.path.stem}-key.toml", folder)
            state = _absolute(site.state or f"{document.path.stem}-state", folder)
        except InputError:
            raise
        except (OSError, ValueError, RuntimeError) as error:
            raise InputError(f"{document.path} has a path that cannot be used ({error}).") from None
        return site.model_copy(update={"data": data, "installed": installed, "key": key, "state": state} | secrecy)

    @property
    def folder(self) -> Path:
        return Path(str(self.state))


def _absolute(path: str, folder: Path) -> str:
    return str((folder / Path(path).expanduser()).resolve())


def relocated(name: str, folder: Path) -> str:
    """Of something that is installed, with any path taken as relative to `folder`."""
    if hub_names.is_pretrained(name):
        return hub_names.relocate(name, folder)
    return usercode.relocate(name, folder) if usercode.is_reference(name) else _absolute(name, folder)


def _placed(data: DataSet, folder: Path, key: str, document: Document) -> DataSet:
    if data.loader:
        return data.model_copy(update={"loader": usercode.relocate(data.loader, folder)})
    validate(SOURCES.kinds[str(data.kind)], data.read, document.place, f"{key}.read")
    if (path := data.path and _absolute(data.path, folder)) and not Path(path).exists():
        raise InputError(located(document.place(f"{key}.path"), f"{key}.path", f"there is no file or folder {path}."))
    return data.model_copy(update={"path": path})
