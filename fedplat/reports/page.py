"""report.html: one offline file for one run or several."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from fedplat.core import run_format
from fedplat.core.errors import InputError
from fedplat.core.files import write_atomically
from fedplat.reports import group_tables, tables
from fedplat.reports.html import render
from fedplat.reports.personal import ClientComparison
from fedplat.reports.run import Run
from fedplat.reports.task_stats import TaskStats

_MOST_DEVICES = 40


def write_report(opened: Sequence[Run], path: Path, round: int | None = None) -> Path:
    """`round` is the one whose timeline is shown."""
    from fedplat.reports import cluster_figures, figures

    for run in opened:
        if run.summary["mode"] == run_format.Mode.SITE:
            raise InputError(f"{run.path} holds a site's own model, and no rounds. The server's folder has those.")
        if run.summary["mode"] in (run_format.Mode.EVALUATION, run_format.Mode.STATISTICS):
            raise InputError(f"{run.path} is of a job that trained nothing. `fedplat jobs` shows its result.")
    runs = _by_name(opened)
    shared_rounds = min((len(run.rounds) for run in opened if run.rounds), default=0)
    if round is not None and not 1 <= round <= shared_rounds:
        raise InputError(f"round: found {round}, but the rounds that every run has are 1 to {shared_rounds}.")
    shown_round = round or shared_rounds
    measure = next(iter(figures.recorded(runs, figures.MEASURE_NAMES)), "train_loss")
    # A private run keeps no counts, bytes or times.
    public = {name: run for name, run in runs.items() if run.summary["selected"] is not None}
    codecs = tables.compression(public)
    page = render(
        "report.html.jinja",
        overview=tables.overview(runs),
        measure=figures.MEASURE_NAMES[measure].capitalize(),
        progress=figures.dry_rounds(public) if measure == "round" else figures.progress(runs, measure),
        has_clock=bool(public),
        metrics=any(run.summary["metrics"] for run in opened) and figures.metrics(runs),
        by_label={name: found for name, run in runs.items() if (found := tables.by_label(run.summary["metrics"]))},
        codecs=codecs,
        traffic=tables.traffic(public),
        compression=codecs and figures.compression(public, measure),
        shown_round=shown_round,
        sections=[_section(name, run, shown_round) for name, run in runs.items()],
        own_scores=[(found, cluster_figures.own_scores(found)) for found in ClientComparison.all_of(runs)],
        mixes=_label_mixes(runs),
    )
    write_atomically(path, page)
    return path


def _by_name(runs: Sequence[Run]) -> dict[str, Run]:
    """A run's name is the shortest end of its path that tells it from the others."""
    paths = [run.path.resolve().parts for run in runs]
    depth = 1
    while len({parts[-depth:] for parts in paths}) < len(paths):
        depth += 1
    return {Path(*parts[-depth:]).as_posix(): run for parts, run in zip(paths, runs, strict=True)}


def _section(name: str, run: Run, shown_round: int) -> dict[str, Any]:
    """The figures and tables of one run. One that has nothing to show is empty."""
    from fedplat.reports import cluster_figures, figures, group_figures

    groups, classes = run.speed_groups(), run.class_scores()
    by_class = group_tables.by_class(classes, groups)
    stats = TaskStats.of(run, shown_round)
    answered = dict([pair for pair in stats.devices.items() if pair[1].sample][:_MOST_DEVICES])
    clusters = run.clusters() or {}
    scores = [score for score in run.client_scores() if score["accuracy"] is not None]
    if run.experiment.get("baseline") == "local":
        clusters = {}
        scores = [score | {"cluster": None} for score in scores]
    is_drawn = clusters.get("dendrogram") or any(cluster["label_counts"] for cluster in clusters.get("clusters", ()))
    return {
        "name": name,
        "run": run,
        "shares": groups and group_figures.shares(groups),
        "groups": groups and group_tables.by_group(groups),
        "classes": by_class and group_figures.classes(classes, groups),
        "by_class": by_class,
        "timeline": stats.timeline and figures.timeline(stats.timeline, _length_s(run, shown_round)),
        "plans": answered and figures.plans(answered),
        "devices": stats.table(),
        "clusters": is_drawn and cluster_figures.clusters(clusters, run.setup["class_names"]),
        "drift": clusters.get("drift", []),
        "fairness": scores and cluster_figures.fairness(run, tables.score_groups(scores)),
        "scores": scores and tables.fairness(scores),
        "staleness": stats.staleness and cluster_figures.staleness(run, stats.staleness),
        "settings": (run.path / run_format.EXPERIMENT).read_text(encoding="utf-8"),
    }


def _length_s(run: Run, round: int) -> float:
    return float(run.rounds[round - 1]["clock_s"] - (run.rounds[round - 2]["clock_s"] if round > 1 else 0.0))


def _label_mixes(runs: dict[str, Run]) -> list[dict[str, Any]]:
    """Runs with the same data share a figure."""
    from fedplat.reports.figures import label_mix

    mixes: dict[str, dict[str, Any]] = {}
    for name, run in runs.items():
        if counts := run.setup["label_counts"]:
            data = repr((run.setup["identity"]["the data"], list(counts)))
            if data not in mixes:
                figure = label_mix(counts.values(), run.setup["class_names"])
                mixes[data] = {"names": [], "setup": run.setup, "figure": figure}
            mixes[data]["names"].append(name)
    return list(mixes.values())
