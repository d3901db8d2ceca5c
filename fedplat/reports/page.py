"""report.html: one offline file for one run or several."""

from __future__ import annotations

import base64
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from fedplat.core import run_format
from fedplat.core.errors import InputError
from fedplat.core.files import PathLike, file_in, user_path, write_atomically
from fedplat.reports.run import Run, load_run
from fedplat.reports.tables import compression, overview, with_records
from fedplat.reports.task_stats import Digest

_MOST_DEVICES = 40
_MARK = b'<meta name="generator" content="fedplat">'


def report(
    runs: Run | PathLike | Iterable[Run | PathLike], out: PathLike | None = None, *, round: int | None = None
) -> Path:
    """Write one report for some runs, and return its path.

    Args:
        runs: Runs or their folders, or one suite's folder.
        out: The file to write. By default `report.html` in a single run's folder, else in the current one.
        round: The round whose timeline is shown. By default the last one that every run has.
    """
    given = [runs] if isinstance(runs, Run | str | os.PathLike) else list(runs)
    if len(given) == 1 and not isinstance(given[0], Run) and (user_path(given[0]) / run_format.SUITE).is_file():
        return _suite_report(user_path(given[0]), out, round)
    opened = list(
        {run.path.resolve(): run for run in (r if isinstance(r, Run) else load_run(r) for r in given)}.values()
    )
    if not opened:
        raise InputError("a report needs at least one run.")
    default = opened[0].path if len(opened) == 1 else Path()
    path = _destination(default if out is None else user_path(out))
    write_report(dict(zip(_names(opened), opened, strict=True)), path, round=round)
    return path


def _suite_report(folder: Path, out: PathLike | None, round: int | None) -> Path:
    from fedplat.reports.suites.comparison import load_suite
    from fedplat.reports.suites.outputs import write_outputs

    if round is not None:
        raise InputError("round: a suite's page has no timeline. Name some of its run folders instead.")
    check_replaceable(folder / run_format.REPORT)
    return write_outputs(load_suite(folder), None if out is None else _destination(user_path(out)))


def _destination(given: Path) -> Path:
    check_replaceable(path := file_in(given, run_format.REPORT))
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"cannot create {path.parent}: {error.strerror}. Choose another file with --out.") from error
    return path


def render(template: str, **values: Any) -> str:
    import jinja2

    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("fedplat.reports", ""), autoescape=True, undefined=jinja2.StrictUndefined
    )
    templates.filters["image"] = lambda svg: "data:image/svg+xml;base64," + base64.b64encode(svg.encode()).decode()
    return templates.get_template(template).render(**values)


def check_replaceable(path: Path) -> None:
    if path.exists() and not (path.is_file() and _MARK in path.read_bytes()[:1000]):
        raise InputError(f"{path} exists, and is not a fedplat report. Move it, or write somewhere else.")


def _names(runs: Sequence[Run]) -> list[str]:
    """The shortest ends of the runs' paths that tell them apart."""
    paths, depth = [run.path.resolve().parts for run in runs], 1
    while len({parts[-depth:] for parts in paths}) < len(paths):
        depth += 1
    return [Path(*parts[-depth:]).as_posix() for parts in paths]


def _length_s(run: Run, round: int) -> float:
    return float(run.rounds[round - 1]["clock_s"] - (run.rounds[round - 2]["clock_s"] if round > 1 else 0.0))


def write_report(
    runs: Mapping[str, Run],
    path: Path,
    round: int | None = None,
) -> None:
    from fedplat.reports import cluster_figures, figures

    shared_rounds = min((len(run.rounds) for run in runs.values() if run.rounds), default=0)
    if round is not None and not 1 <= round <= shared_rounds:
        raise InputError(f"round: found {round}, but the rounds that every run has are 1 to {shared_rounds}.")
    shown_round = round or shared_rounds
    known = (
        key for key in figures.MEASURE_NAMES if any(r[key] is not None for run in runs.values() for r in run.rounds)
    )
    measure, codecs = next(known, "train_loss"), compression(runs)
    sections: list[dict[str, Any]] = []
    mixes: dict[str, dict[str, Any]] = {}
    for name, run in runs.items():
        digest = Digest.of(run, shown_round)
        answered = dict([pair for pair in digest.devices.items() if pair[1].sample][:_MOST_DEVICES])
        clusters, scores = run.clusters() or {}, [s for s in run.client_scores() if s["accuracy"] is not None]
        if run.experiment.get("baseline") == "local":
            clusters, scores = {}, [score | {"cluster": None} for score in scores]
        is_drawn = clusters.get("dendrogram") or any(
            cluster["label_counts"] for cluster in clusters.get("clusters", ())
        )
        sections.append(
            {
                "name": name,
                "run": run,
                "timeline": figures.timeline(digest.timeline, _length_s(run, shown_round)) if digest.timeline else None,
                "plans": figures.plans(answered) if answered else None,
                "devices": digest.table(),
                "clusters": cluster_figures.clusters(clusters, run.setup["class_names"]) if is_drawn else None,
                "drift": clusters.get("drift", []),
                "fairness": cluster_figures.fairness(run, scores) if scores else None,
                "scores": cluster_figures.fairness_table(scores) if scores else None,
                "staleness": cluster_figures.staleness(run, digest.staleness) if digest.staleness else None,
                "settings": (run.path / run_format.EXPERIMENT).read_text(encoding="utf-8"),
            }
        )
        setup = run.setup
        if not setup["label_counts"]:
            continue
        if (data := repr((setup["identity"]["the data"], list(setup["label_counts"])))) not in mixes:
            mixes[data] = {
                "names": [],
                "setup": setup,
                "figure": figures.label_mix(setup["label_counts"].values(), setup["class_names"]),
            }
        mixes[data]["names"].append(name)

    page = render(
        "report.html.jinja",
        overview=overview(runs),
        measure=figures.MEASURE_NAMES[measure].capitalize(),
        progress=figures.progress(runs, measure) if measure != "round" else figures.pace(with_records(runs)),
        has_clock=bool(with_records(runs)),
        metrics=figures.metrics(runs) if any(run.summary["metrics"] for run in runs.values()) else None,
        codecs=codecs,
        traffic=cluster_figures.traffic(with_records(runs)),
        compression=codecs and figures.compression(with_records(runs), measure),
        shown_round=shown_round,
        sections=sections,
        mixes=list(mixes.values()),
    )
    write_atomically(path, page)
