"""Every pair of parts trains and resumes, or is refused before the run with the reason."""

import itertools
import random

import pytest

import fedplat
from fedplat.config.load import Layer, resolve
from fedplat.server.strategy import SLOTS
from tests.helpers import assert_same_run, whole_and_resumed

KINDS = {slot.key: list(slot.kinds) for slot in SLOTS}
PAIRS = [
    ((one, first), (other, second))
    for one, other in itertools.combinations(KINDS, 2)
    for first, second in itertools.product(KINDS[one], KINDS[other])
]


def clashes(one, other):
    """By the traits, so that a new kind needs no entry here."""
    (key, kind), (other_key, other_kind) = one, other
    part, other_part = PARTS[key, kind], PARTS[other_key, other_kind]
    if other_key == "strategy.secure" and other_part.is_on:
        if key in ("strategy.codec", "strategy.downlink"):
            return not (part.is_plain or (key == "strategy.downlink" and part.sends_steps))
        return part.needs_single_updates
    if other_key == "strategy.schedule":
        return other_part.beside([part]).is_asynchronous and part.needs_cohort and key != "strategy.downlink"
    if other_key == "strategy.transform" and other_part.narrowing:
        return part.needs_whole_model or getattr(part, "has_personal_model", False)
    if (key, other_key) == ("strategy.objective", "strategy.transform"):
        return part.has_personal_model and other_part.needs_one_model
    if other_key != "strategy.clustering":
        return False
    if key == "strategy.downlink":
        return part.sends_steps and (other_part.has_own_models or other_part.has_edges)
    needs_one_server = part.needs_one_server or (key == "strategy.objective" and part.defines("extras"))
    return (part.needs_one_model and other_part.has_own_models) or (needs_one_server and other_part.has_edges)


PARTS = {(slot.key, kind): part() for slot in SLOTS for kind, part in slot.kinds.items()}
REFUSED = {pair for pair in PAIRS if clashes(*pair) or clashes(*reversed(pair))}


def mended(parts, kept):
    """With a default in place of one side of each refused pair."""
    for pair in sorted(REFUSED):
        if all(parts[key] == kind for key, kind in pair):
            key = next(key for key, kind in pair if (key, kind) not in kept)
            parts[key] = KINDS[key][0]
    return parts


def strategies():
    """A few dozen whole strategies that have every other pair between them."""
    rng, left = random.Random(0), dict.fromkeys(pair for pair in PAIRS if pair not in REFUSED)
    while left:
        tries = ({key: rng.choice(kinds) for key, kinds in KINDS.items()} | dict(next(iter(left))) for _ in range(60))
        tries = (mended(parts, next(iter(left))) for parts in tries)
        covers = [(set(itertools.combinations(parts.items(), 2)), parts) for parts in tries]
        pairs, parts = max(covers, key=lambda c: len(c[0] & left.keys()))
        left = {pair: None for pair in left if pair not in pairs}
        # The first strategies hold most of the pairs, and each of the last only a few more.
        marks = [pytest.mark.slow] if len(left) < len(PAIRS) / 10 else []
        yield pytest.param(parts, id="-".join(parts.values()), marks=marks)


def test_the_built_in_parts_declare_what_they_need():
    refused = {(one[1], other[1]) for one, other in REFUSED}
    cohorts = ("amble", "nested-dithered", "deft", "micro", "exdyna", "balanced", "random", "edges", "similar")
    assert refused >= set(itertools.product(cohorts, ("buffered", "mixing")))
    assert refused >= set(itertools.product(("scaffold", "changes"), ("balanced", "random", "edges", "similar")))
    assert ("pufferfish", "similar") in refused
    assert refused.isdisjoint({("pufferfish", "edges"), ("proximal", "similar"), ("sage", "buffered")})


@pytest.mark.parametrize("pair", sorted(REFUSED))
def test_it_is_refused_with_both_names(pair):
    with pytest.raises(fedplat.InputError) as refusal:
        resolve([Layer.of(dict(pair))])
    assert all(kind in str(refusal.value) for _, kind in pair)


@pytest.mark.parametrize("parts", list(strategies()))
def test_it_trains_and_resumes(simulate, parts):
    settings = {"rounds": 4, "clients_per_round": 4, "fleet": {"preset": "lognormal", "dropout": 0.1}} | parts
    settings |= {"model": {"kind": "mlp", "hidden": [16]}, "train": {"batch_size": 120}, "evaluate.every": 0}
    settings |= {"strategy.clustering.warmup": 0} if parts["strategy.clustering"] == "similar" else {}
    if PARTS["strategy.objective", parts["strategy.objective"]].needs_local_layers:
        settings["train.local"] = ["@last"] * (parts["strategy.transform"] == "none")
    if parts["strategy.secure"] == "masks":
        settings["clients_per_round"] = 12
    # The median of very sparse updates is zero.
    if parts["strategy.aggregator"] == "median" and hasattr(
        PARTS["strategy.codec", parts["strategy.codec"]], "density"
    ):
        settings["strategy.codec.density"] = 0.3
    whole, halfway, resumed = whole_and_resumed(simulate, settings, 2)
    assert whole.summary["aggregated"] >= 4
    assert not whole.summary["refused"]
    assert any(not value.equal(halfway[name]) for name, value in whole.state_dict().items())
    assert_same_run(resumed, whole)
