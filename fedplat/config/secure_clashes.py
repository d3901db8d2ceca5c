"""What cannot work when the server has only a sum of updates."""

from __future__ import annotations

from collections.abc import Iterator

from fedplat.config.experiment import Experiment
from fedplat.secure.settings import Masks
from fedplat.strategies.clustering.tiers import Tiers


def with_secure(experiment: Experiment) -> Iterator[tuple[str, str]]:
    """The key of each setting, and what is wrong with it."""
    strategy = experiment.strategy_at_work.for_run(experiment.rounds)
    if not isinstance(secure := strategy.secure, Masks):
        return
    if not strategy.codec.is_plain:
        yield (
            "strategy.codec",
            f"{strategy.codec.kind} codes each update in its own way, and under masks updates add up only in a code "
            "that all clients share. Use dense, and compress with strategy.secure.rank and strategy.secure.bits.",
        )
    if not (strategy.downlink.is_plain or strategy.downlink.sends_steps):
        yield (
            "strategy.downlink",
            f"{strategy.downlink.kind} may round the model differently for each client, and under masks "
            "neighbours check that they have the same. Use dense, or one that sends the model's steps.",
        )
    for name, part in strategy.parts.items():
        if part.needs_single_updates:
            yield (
                f"strategy.{name}",
                f"{part.kind} needs single clients' updates, losses or labels, and under masks the server has "
                "only their sum. Choose another.",
            )
        if part.sets_shares and not secure.planned:
            yield "strategy.secure.planned", f"it is false, but the {name} {part.kind} sets clients' rates or weights."
    if experiment.privacy.is_on and secure.rank is not None:
        yield "strategy.secure.rank", "clients add their noise to the whole update, so it must be none under privacy."
    if experiment.evaluate.clients < secure.min_clients:
        yield "evaluate.clients", f"scores come as a secure sum, which needs {secure.min_clients} clients."
    if experiment.engine.full_masks and experiment.engine.ray:
        yield "engine.full_masks", "a client's secrets stay in one process, and cannot follow it among Ray's workers."


def too_few(experiment: Experiment) -> str | None:
    """Why every sum would be void."""
    strategy = experiment.strategy_at_work
    if not isinstance(secure := strategy.secure, Masks):
        return None
    edges = strategy.clustering.clusters if isinstance(strategy.clustering, Tiers) else 1
    if (each := experiment.wanted // edges) >= secure.min_clients:
        return None
    where = f"each of the {edges} edges would have" if edges > 1 else "a round has"
    return f"a secure sum needs {secure.min_clients} clients, and {where} {each}. Use more clients in a round."
