"""Puts an experiment into a hub's queue, with a copy of the code and the files that it reads."""

from __future__ import annotations

import logging
import secrets
import shutil
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import tomli_w
from filelock import FileLock

from fedplat.config import compatibility
from fedplat.config.experiment import Experiment
from fedplat.config.inputs import files_of, is_code, rewritten
from fedplat.config.load import Layer, resolve
from fedplat.config.merge import is_path
from fedplat.config.noise import at_noise, with_noise
from fedplat.config.toml_files import Table
from fedplat.core import hub_names, run_format, usercode
from fedplat.core.errors import InputError, suggest
from fedplat.core.files import write_atomically
from fedplat.core.names import natural
from fedplat.core.settings import NONE, PASSED
from fedplat.data.file_sources import Arrays, Files
from fedplat.data.sources import PassedData, UsersData
from fedplat.data.tables.source import Table as TableSource
from fedplat.deployment.keys import Keys
from fedplat.deployment.offers import INSTALLED, MOST_OFFER_BYTES, JobKind, Offer
from fedplat.services.hub.folder import JOB, HubFolder, Job
from fedplat.services.installed import hash_of, title_of
from fedplat.services.job_settings import is_offered, offered_part

log = logging.getLogger("fedplat")
_INPUTS = "inputs"
#: What a run that starts from another reads of its folder.
_OF_A_RUN = (run_format.MODEL, run_format.PREPROCESSING, run_format.SETUP)


def submit_job(hub: HubFolder, experiment: Experiment, name: str, kind: JobKind, test_data: Path | None) -> int:
    """Gives the job's number. The job appears whole or not at all."""
    sites = _sites(experiment.deploy.sites, Keys(hub.keys))
    experiment = for_sites(experiment, len(sites), kind, test_data)
    if isinstance(data := experiment.data, Arrays) and data.test_path is None and kind == "training":
        # It says so if the model cannot be sized without a test set.
        data.without_clients(None, experiment.reading)
    try:
        hub.jobs.mkdir(exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".new-", dir=hub.jobs) as scratch:
            (folder := Path(scratch, "job")).mkdir()
            copies = _Copies(folder)
            write_atomically(folder / run_format.EXPERIMENT, tomli_w.dumps(rewritten(_table(experiment), copies.of)))
            test = None if test_data is None or isinstance(experiment.data, Files) else copies.of("", str(test_data))
            # The hashes are of the copies, which are what will run.
            offer = offer_of(resolve([Layer.of(folder / run_format.EXPERIMENT)]), name, kind)
            with FileLock(hub.jobs / ".lock"):
                number = max(hub.numbers() | hub.numbers(hub.runs), default=0) + 1
                offer = Offer.model_validate(offer.model_dump() | {"number": number})
                waiting = experiment.deploy.model_dump(include={"min_clients", "wait_s", "silence_s"})
                own = {"rounds": experiment.rounds, "test_data": test, "import_paths": copies.import_paths}
                write_atomically(
                    folder / JOB, Job(offer=offer, sites=sites, **own, **waiting).model_dump_json(indent=1)
                )
                hub.audit.note("submitted", job=number, id=offer.id, sites=sites, offer=offer.model_dump())
                folder.rename(hub.job_folder(number))
    except OSError as error:
        raise InputError(
            f"cannot use {error.filename or hub.jobs}: {error.strerror}. Nothing was submitted."
        ) from error
    return number


def _sites(named: Sequence[str] | None, keys: Keys) -> list[str]:
    known = sorted(keys.members().values(), key=natural)
    if not known:
        raise InputError("the hub has no sites yet. Invite some with `fedplat invite`.")
    for name in sorted(set(named or ()) - set(known)):
        raise InputError(f"deploy.sites: the hub has no site {name!r}. {suggest(name, known[:30])}")
    if named and len(set(named)) < len(named):
        raise InputError("deploy.sites: a site is listed twice.")
    return list(named or known)


def _data_name(experiment: Experiment) -> str:
    data = experiment.data
    if experiment.deploy.data is not None:
        return experiment.deploy.data
    if isinstance(data, Files) and data.path:
        return Path(data.path).stem[:100]
    if data.counts_itself or data.kind in ("own", PASSED):
        raise InputError("deploy.data: say what the sites call the data set, as in --data patients.")
    return data.kind


def for_sites(experiment: Experiment, sites: int, kind: JobKind, test_data: Path | None) -> Experiment:
    """With these sites as its clients. The hub reads no data of theirs, even if a simulation did."""
    compatibility.check_real(experiment)
    data, table = experiment.data, _table(experiment)
    if experiment.deploy.edges:
        raise InputError("deploy.edges: a hub's sites connect to the hub itself. For edges, use `fedplat server`.")
    if experiment.model.kind == PASSED and kind != "statistics":
        raise InputError("model.kind: a job cannot be handed a module from Python. Name it as 'file.py:name'.")
    if kind == "statistics" and not isinstance(data, TableSource):
        raise InputError(f"data.kind: statistics are of tables, and the kind is {data.kind!r}.")
    if "clients" in data.model_fields_set and data.clients != sites and kind == "training":
        log.warning("The experiment has %s clients, and the job has %s sites.", f"{data.clients:,}", f"{sites:,}")
    if (experiment.deploy.min_clients or 0) > sites:
        raise InputError(
            f"deploy.min_clients: found {experiment.deploy.min_clients:,}, but the job has {sites:,} sites."
        )
    table["data"]["clients"], table["clients_per_round"] = sites, min(experiment.clients_per_round, sites)
    if test_data is not None and not test_data.exists():
        raise InputError(f"--test-data: there is no file or folder {test_data}.")
    table["deploy"]["data"] = _data_name(experiment)
    if isinstance(data, Files):
        test = test_data or data.test_path or (data.parts()[1] if data.has_test else None)
        table["data"] |= {"path": NONE, "test_path": NONE if test is None or kind != "training" else str(test)}
        table["data"]["partition"] = {"kind": "iid"}
    if kind == "statistics":
        table["data"]["preprocessing"], table["evaluate"] = NONE, {"holdout": 0.0}
        table = {key: table[key] for key in ("data", "labels", "evaluate", "deploy", "clients_per_round")}
        table["task"], table["strategy"] = {"kind": experiment.task.kind}, only_secure(experiment.table())
    job = resolve([Layer.of(table)])
    # Sites work out what a job costs from its noise.
    return at_noise(job, noise) if (noise := with_noise(job.counted(sites)).privacy.noise) else job


def only_secure(table: Table) -> Table:
    """The strategy of a job that trains nothing. What was asked for in secure sums stays in them."""
    secure = table["strategy"].get("secure", {})
    return {"secure": secure | {"planned": False}} if secure.get("kind") == "masks" else {}


def _table(experiment: Experiment) -> Table:
    """Without what only a simulation or a client reads. A hub saves every round."""
    table = {key: value for key, value in experiment.table().items() if key != "fleet"}
    table["deploy"]["routes"], table["output"]["checkpoint_every"] = [], NONE
    if is_path(table["strategy"]["preset"]):
        table["strategy"]["preset"] = NONE
    return table


def offer_of(experiment: Experiment, name: str, kind: JobKind) -> Offer:
    """With the number 1."""
    installed, data, table = dict[str, str](), experiment.data, experiment.table()

    def by_hash(key: str, text: str) -> str:
        try:
            digest = hash_of(text, getattr(experiment.model, "revision", None))
        except InputError as error:
            raise InputError(f"{key}: {str(error).removeprefix(f'{key}: ')}") from error
        installed[digest] = title_of(text)
        return INSTALLED + digest

    if isinstance(data, UsersData):
        # The function loads every client's samples, and each site has only its own.
        table["data"] = {
            "kind": PASSED,
            "clients": data.clients,
            "augment": PassedData(augment=data.augmentations()).augment,
        }
    settings = offered_part(table)
    pretrained = settings["model"].pop("kind") if hub_names.is_pretrained(experiment.model.kind) else None
    settings = rewritten(settings, lambda key, text: by_hash(key, text) if is_offered(key) else text)
    if pretrained:
        settings["model"] |= {"kind": by_hash("model.kind", pretrained), "revision": NONE}
    if isinstance(data, TableSource) and data.preprocessing:
        settings["data"]["preprocessing"] = True
    nonce = secrets.token_hex(8)
    offer = Offer(
        number=1,
        nonce=nonce,
        name=name[:100],
        kind=kind,
        data=_data_name(experiment),
        settings=settings,
        installed=installed,
    )
    if len(offer.model_dump_json()) > MOST_OFFER_BYTES:
        raise InputError(f"the job's settings take more than {MOST_OFFER_BYTES:,} bytes. List fewer categories.")
    return offer


@dataclass
class _Copies:
    """Copies an experiment's inputs into a job's folder, so that a later edit does not change a job that waits."""

    folder: Path
    import_paths: list[str] = field(default_factory=list)
    #: For each folder that files are taken from, where they go.
    _places: dict[Path, Path] = field(default_factory=dict)

    def of(self, key: str, text: str) -> str:
        """What names the copy, from the job's folder."""
        if (found := files_of(key, text) if key != "model.kind" or is_code(key, text) else self._model(text)) is None:
            return text
        source, files = found
        if key == "train.start_from" and Path(text).is_dir():
            files = [file for name in _OF_A_RUN if (file := Path(text, name)).exists() or name == run_format.MODEL]
        place = self._places.setdefault(source, Path(_INPUTS, str(len(self._places))))
        for file in files:
            (copy := self.folder / place / file.relative_to(source)).parent.mkdir(parents=True, exist_ok=True)
            try:
                shutil.copyfile(file, copy)
            except FileNotFoundError:
                raise InputError(f"{key or '--test-data'}: there is no file {file}.") from None
        if not is_code(key, text):
            return f"./{place / Path(text).name}"
        if not text.rpartition(":")[0].endswith(".py"):
            self.import_paths.append(str(place))
            return text
        return str(place / usercode.without_folder(text))

    @staticmethod
    def _model(folder: str) -> tuple[Path, list[Path]]:
        from fedplat.data.hub import ModelFiles

        return Path(folder).parent, ModelFiles.at(Path(folder)).files()
