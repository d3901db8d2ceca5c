"""Evaluation on clients' own held-out samples, and the files that describe clients, classes and clusters."""

from __future__ import annotations

import csv
import io
import math
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedplat.core import run_format, seeding
from fedplat.core.files import write_atomically, write_json
from fedplat.core.text import as_cell
from fedplat.models.evaluation import Evaluator
from fedplat.models.metrics import Tally
from fedplat.server.evaluation import GlobalModel
from fedplat.server.round_context import RoundContext
from fedplat.server.state import Server, ServerState
from fedplat.server.stopping import Evaluation

#: The labels that some clients hold between them in a round, where the run knows that.
PooledLabels = Callable[[Sequence[int], int], list[int]]


def scored(clients: NDArray[np.int64], seed: int, most: int) -> list[int]:
    """Those of the clients that score the model. They are the same in every round."""
    if len(clients) > most:
        clients = np.sort(clients[np.argpartition(seeding.uniform(seed, "scored", 0, clients), most)[:most]])
    chosen: list[int] = clients.tolist()
    return chosen


def score_clients(
    server: Server, state: ServerState, settings: Evaluation, evaluator: Evaluator, folder: Path
) -> dict[str, Any]:
    """Write each client's score with the model that it would be given. Returns the figures for the round's record."""
    asked = state.by_model(scored(server.transport.enrolled(), server.seed, settings.clients))
    scores = dict(sorted(server.transport.evaluate(asked, state.round).items()))
    tallies = [score.tallies for score in scores.values() if score.tallies is not None]
    scores = {client: score for client, score in scores.items() if score.loss_sum <= settings.max_loss * score.samples}
    if len(scores) < server.least_scores:
        return {}
    pooled, metrics = evaluator.finish(sum(tallies, np.zeros(evaluator.tally_size)))
    if server.strategy.secure.is_on:
        # Real clients' scores come as sums, so a simulation shows no more.
        count, right, loss_sum = np.sum([score[:3] for score in scores.values()], 0).tolist()
        share = {"accuracy": right / count if pooled is None else pooled} if evaluator.criterion.has_accuracy else {}
        return {"loss": loss_sum / count, "metrics": metrics} | share
    text = io.StringIO()
    cluster_of = partial(server.strategy.clustering.cluster_of, RoundContext(server, state).cluster_context())
    has_classes = evaluator.criterion.has_accuracy
    rows = csv.writer(text, lineterminator="\n")
    rows.writerow(run_format.SCORE_COLUMNS)
    for (client, score), device in zip(
        scores.items(), server.transport.population.device_names(list(scores)), strict=True
    ):
        accuracy, loss = (f"{value / score.samples:.6g}" for value in (score.correct, score.loss_sum))
        rows.writerow([client, as_cell(device), cluster_of(client), score.samples, accuracy * has_classes, loss])
    write_atomically(folder / run_format.SCORES, text.getvalue(), durable=False)
    samples, correct, losses = np.array([score[:3] for score in scores.values()], float).T
    # A client counts for no more than its share of the samples that the server counts for it.
    trained = np.array(server.transport.population.samples(list(scores)))
    accuracies, weights = (
        np.sort(correct / samples),
        samples.clip(max=(trained + 1) * (settings.holdout / (1 - settings.holdout) or 1) + 1),
    )
    figures = {"loss": float(np.average(losses / samples, weights=weights)), "metrics": metrics}
    if not has_classes:
        return figures
    return figures | {
        "accuracy": float(np.average(correct / samples, weights=weights)) if pooled is None else pooled,
        "client_accuracy": float(accuracies.mean()),
        "worst_tenth": float(accuracies[: math.ceil(len(accuracies) / 10)].mean()),
        "client_spread": float(accuracies.std()),
    }


def write_class_scores(names: Sequence[str], present: Tally, right: Tally, shows_counts: bool, folder: Path) -> None:
    """A class that the test set lacks has no accuracy."""
    text = io.StringIO()
    rows = csv.writer(text)
    rows.writerow(run_format.CLASS_COLUMNS)
    for name, count, correct in zip(names, present.tolist(), right.tolist(), strict=False):
        rows.writerow([as_cell(name), int(count) if shows_counts else "", f"{correct / count:.6g}" if count else ""])
    write_atomically(folder / run_format.CLASS_SCORES, text.getvalue(), durable=False)


def write_clusters(
    server: Server, state: ServerState, model: GlobalModel, labels: PooledLabels | None, folder: Path
) -> None:
    members: dict[int, list[int]] = {cluster: [] for cluster in state.clusters.models}
    for client, cluster in sorted(state.clusters.owners.items()):
        members.setdefault(cluster, []).append(client)
    entries = []
    for cluster, clients in sorted(members.items()):
        counts = labels(clients, state.round) if labels and clients else None
        entries.append(entry := dict[str, Any](cluster=cluster, members=clients, label_counts=counts))
        if cluster in state.clusters.models:
            entry["model"] = f"{run_format.CLUSTER_MODELS}/{cluster}.safetensors"
            (folder / run_format.CLUSTER_MODELS).mkdir(exist_ok=True)
            model.save(state.clusters.models[cluster], folder / entry["model"])
    if entries:
        findings = server.strategy.clustering.findings(state.parts["clustering"])
        write_json(folder / run_format.CLUSTERS, {"format": run_format.RUN_FORMAT, "clusters": entries} | findings)
