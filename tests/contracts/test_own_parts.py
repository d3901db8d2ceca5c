"""Users' own codecs, clusterings and client algorithms: simulated, deployed, resumed, and when they are mistaken."""

import copy
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import fedplat
from fedplat import parts
from fedplat.compression.base import Decoder, Encoded
from fedplat.compression.wire import Packet
from tests.helpers import assert_same_run, clients_of, weight_gap, whole_and_resumed
from tests.threads import SMALL, deploy

EXAMPLES = Path(__file__).parents[2] / "examples"
EIGHT_BITS = {"kind": f"{EXAMPLES}/own_codec/eight_bits.py:EightBits", "levels": 3}
BY_DIRECTION = {"kind": f"{EXAMPLES}/own_clustering/by_direction.py:ByDirection", "split_round": 2}
MOMENTUM = {"kind": f"{EXAMPLES}/own_algorithm/client_momentum.py:ClientMomentum"}


class Thirds(parts.Codec):
    """Three exchanges, each with a third of the values."""

    feedback: bool = False
    asks_again = True

    def encode(self, update, context):
        raise NotImplementedError

    def decode(self, message, context):
        raise NotImplementedError

    def expected_bytes(self, size):
        return 4 * size // 3

    def compress(self, update, context):
        return Encoded(update[0::3].tobytes(), None)

    def compress_again(self, update, context):
        return Encoded(update[context.brief[0] :: 3].tobytes(), None)

    def decoder(self, cohort):
        return ThirdsDecoder(self, cohort)


class ThirdsDecoder(Decoder):
    def requests(self, exchange, messages):
        return dict.fromkeys(messages, bytes([exchange + 1])) if exchange < 2 else {}

    def packet(self, client, messages):
        values = np.empty(self.size, np.float32)
        for first, message in enumerate(messages):
            values[first::3] = np.frombuffer(message, np.float32)
        return Packet(None, values)


class Smoothed(parts.Codec):
    """It changes its memory in place, under a name that the pipeline uses itself."""

    def encode(self, update, context):
        mean = context.memory.setdefault("update", np.zeros_like(update))
        mean += (update - mean) / 2
        return mean.tobytes()

    def decode(self, message, context):
        return np.frombuffer(message, np.float32)


class OddAndEven(parts.Tiers):
    def assign(self, context, cohort):
        return [client % 2 for client in cohort]


class Drift(parts.Algorithm):
    """FedDyn's client: it keeps the sum of its deltas, and its gradient gets mu (w - w_global + that sum)."""

    mu: float = 0.5

    @property
    def pull(self):
        return self.mu

    def offset(self, start):
        # Names that the pipeline uses itself must not collide with these.
        return self.mu * start.kept["residual"] if start.kept else None

    def finish(self, start, delta, work):
        keep = {"residual": start.kept.get("residual", 0) + delta}
        return parts.Finish(delta, keep, {"tasks": start.extras["tasks"] + 1})

    def extras(self, size):
        return {"tasks": torch.zeros(())}


OWN = {
    "codec": {"strategy.codec": EIGHT_BITS},
    "downlink": {"strategy.downlink": EIGHT_BITS},
    "three-exchanges": {"strategy.codec": Thirds()},
    "clustering": {"strategy.clustering": BY_DIRECTION, "labels.groups": 2, "strategy.codec": EIGHT_BITS},
    "tiers": {"strategy.clustering": OddAndEven(rounds=2)},
    "algorithm": {"strategy.objective": MOMENTUM},
    "algorithm-and-codec": {"strategy.objective": Drift(), "strategy.codec": EIGHT_BITS},
}


IN_FLIGHT = {"strategy": "fedbuff", "strategy.schedule.size": 6, "fleet.jitter": 0.5}


@pytest.mark.parametrize("own", [*OWN.values(), IN_FLIGHT | {"strategy.codec": Smoothed(), "engine.feedback_mb": 9}])
@pytest.mark.slow
def test_it_resumes_bit_for_bit(simulate, own):
    settings = {"rounds": 5, "clients_per_round": 8, "fleet.dropout": 0.2, "engine.feedback_mb": 0.01} | own
    whole, _, resumed = whole_and_resumed(simulate, settings, 3)
    assert (whole.summary["aggregated"] > 20, whole.summary["refused"]) == (True, 0)
    assert_same_run(resumed, whole)


@pytest.mark.parametrize("name", OWN)
def test_deployed_it_gives_the_simulators_model_and_bytes(name):
    settings = {"data.clients": 3, "rounds": 4, "engine.kind": "sequential"} | OWN[name]
    real, simulated = deploy(settings), fedplat.simulate(SMALL, overrides=settings, out="simulated")
    assert weight_gap(real, simulated) < 1e-6
    for key in ("up_bytes", "down_bytes", "aggregated"):
        assert real.summary[key] == simulated.summary[key]
    assert real.clusters() == simulated.clusters()


def test_a_codec_is_charged_its_real_length_and_gets_error_feedback(simulate):
    settings = {"rounds": 12, "clients_per_round": 12}
    dense = simulate(settings)
    with_feedback, without = (
        simulate(settings | {"strategy.codec": EIGHT_BITS | {"levels": 1, "feedback": on}}) for on in (True, False)
    )
    assert {task["up_bytes"] for task in with_feedback.tasks()} == {2 + 4 + 650}
    assert weight_gap(with_feedback, dense) < weight_gap(without, dense) / 3


def test_three_exchanges_bring_the_whole_update_and_each_takes_time(simulate):
    settings = {"fleet.latency_ms": 500, "engine.kind": "sequential"}
    dense, thirds = simulate(settings), simulate(settings | {"strategy.codec": Thirds()})
    assert weight_gap(dense, thirds) < 1e-6
    assert {(task["up_bytes"], round(task["second_s"], 1)) for task in thirds.tasks()} == {(4 * 650, 2.0)}


def test_a_message_that_cannot_be_decoded_is_refused_and_the_run_goes_on(caplog):
    def alter(sites):
        (stage,) = (
            sites[1]
            ._site.open(sites[1]._site._policy.own.model_copy(update={"classes": 10}))
            .clients["whole"]
            .pipeline.stages
        )
        send = stage.send

        def cut_short(chunk):
            send(chunk)
            chunk.uploads[0] = type(chunk.uploads[0])(chunk.uploads[0].payload[:5], 1.0)

        stage.send = cut_short

    run = deploy({"strategy.codec": EIGHT_BITS}, alter=alter)
    assert {(task["client"], task["outcome"]) for task in run.tasks()} == {(0, "aggregated"), (1, "refused")}
    assert "refused the reply of client 1: decode raised ValueError" in caplog.text


@pytest.mark.parametrize("engine", ["batched", "sequential"])
def test_an_algorithms_state_follows_a_plain_loop(simulate, engine):
    clients, module, mu = clients_of([8, 8, 8]), nn.Linear(4, 3), 0.5
    settings = {"rounds": 4, "clients_per_round": 2, "train": {"epochs": 3, "batch_size": 8}, "engine.kind": engine}
    run = simulate(settings | {"strategy.objective": Drift(mu=mu)}, model=module, data=clients)

    flat, sums = nn.utils.parameters_to_vector, {}
    model = flat(module.parameters()).detach()
    for round in range(1, 5):
        deltas = []
        for client in (task["client"] for task in run.tasks() if task["round"] == round):
            nn.utils.vector_to_parameters(model.clone(), (own := copy.deepcopy(module)).parameters())
            optimizer, (inputs, labels) = torch.optim.SGD(own.parameters(), 0.1), clients[client]
            for _ in range(3):
                optimizer.zero_grad()
                moved = flat(own.parameters()) - model + sums.get(client, 0)
                (nn.functional.cross_entropy(own(inputs), labels) + mu / 2 * moved.square().sum()).backward()
                optimizer.step()
            deltas.append(flat(own.parameters()).detach() - model)
            sums[client] = sums.get(client, 0) + deltas[-1]
        model = model + sum(deltas) / 2
    found = run.state_dict()
    torch.testing.assert_close(flat([found["weight"], found["bias"]]), model)


def test_an_algorithm_keeps_nothing_from_an_update_that_was_not_used(simulate):
    seen = []

    class Counting(parts.Algorithm):
        def finish(self, start, delta, work):
            seen.append((work.round, work.client, int(start.kept.get("count", 0))))
            return parts.Finish(delta, {"count": torch.tensor(seen[-1][2] + 1)})

    schedule = {"strategy.schedule.extra": 1, "fleet.jitter": 0.5, "fleet.up_mbps": 0.001, "clients_per_round": 4}
    run = simulate({"rounds": 5, "strategy.objective": Counting()} | schedule)
    used = [(task["round"], task["client"]) for task in run.tasks() if task["outcome"] == "aggregated"]
    assert len(seen) == 2 * len(used)
    for round, client, count in seen:
        assert count == sum(earlier < round and own == client for earlier, own in used)


def test_a_clustering_gives_groups_that_disagree_a_model_each(simulate):
    class Halves(parts.Clustering):
        def assign(self, context, cohort):
            return {client: 7 * (client % 2) for client in sorted(cohort)}

    (inputs, _), zeros = clients_of([40])[0], torch.zeros(40, dtype=torch.long)
    clients = [(inputs, zeros + client % 2) for client in range(4)]
    run = simulate({"strategy.clustering": Halves(), "train.lr": 1.0}, model=nn.Linear(4, 2), data=clients)
    assert [(entry["cluster"], entry["members"]) for entry in run.clusters()["clusters"]] == [(0, [0, 2]), (7, [1, 3])]
    assert [int(run.state_dict(cluster)["bias"].argmax()) for cluster in (0, 7)] == [0, 1]


def codec(**methods):
    plain = {"encode": lambda s, u, c: u.tobytes(), "decode": lambda s, m, c: np.frombuffer(m, np.float32)}
    return {"strategy.codec": type("Mine", (parts.Codec,), plain | methods | {"__module__": __name__})()}


def part(key, base, **methods):
    return {f"strategy.{key}": type("Mine", (base,), methods | {"__module__": __name__})()}


def with_setting(key, base, name):
    with warnings.catch_warnings(action="ignore"):
        return part(key, base, __annotations__={name: int}, **{name: 1})


def finishing(make):
    return part("objective", parts.Algorithm, finish=lambda self, start, delta, work: make(delta))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (codec(encode=lambda s, u, c: u), "returned a ndarray from encode, and not bytes"),
        (codec(encode=lambda s, u, c: 1 / 0), "raised ZeroDivisionError"),
        (codec(decode=lambda s, m, c: np.zeros(3)), r"decodes to the shape \(3,\)"),
        (codec(decode=lambda s, m, c: np.full(c.size, np.nan)), "not finite"),
        (codec(encode=lambda s, u, c: 5 * u.tobytes(), decode=lambda s, m, c: np.zeros(c.size)), "most_bytes"),
        (codec(encode=lambda s, u, c: c.memory.update(n=1) or u.tobytes()), "put a int in context.memory"),
        (codec(decode=lambda s, m, c: c.memory.get("mean", 0)), "context.memory is on the client"),
        (codec(encode=lambda s, u, c: setattr(s, "last", u)), "self.last cannot be set"),
        (part("objective", parts.Algorithm, pull=lambda self: 1.0), "should have @property above its pull"),
        (part("objective", parts.Algorithm, finnish=lambda self: None), "never called. Name it 'finish'"),
        (with_setting("objective", parts.Algorithm, "pull"), "return it from a @property pull"),
        (with_setting("clustering", OddAndEven, "groups"), "is the name of a method"),
        (codec() | {"privacy.noise": 1.0}, "void the privacy guarantee"),
        (finishing(parts.Finish) | {"privacy.noise": 1.0}, "void the privacy guarantee"),
        (finishing(parts.Finish) | {"strategy.clustering": "similar"}, "works on one model"),
        (
            part("objective", Drift, needs_one_server=False) | {"strategy.clustering": "random"},
            "has extras that one server must merge",
        ),
        ({"strategy": "fedbuff", "strategy.clustering": OddAndEven()}, "needs a cohort"),
        ({"strategy.clustering": OddAndEven(), "deploy.edges": True}, "deploy.edges"),
    ],
)
def test_what_can_be_known_before_the_run_is_refused_then(simulate, settings, message):
    with pytest.raises(fedplat.InputError, match=message):
        simulate(settings)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (finishing(lambda delta: delta), "returned a Tensor, and not a fedplat.parts.Finish"),
        (finishing(lambda delta: parts.Finish(delta[:3])), r"its delta has the shape \(3,\)"),
        (finishing(lambda delta: parts.Finish(delta, {"count": 1})), "should be tensors"),
        (finishing(lambda delta: parts.Finish(delta, extras={"x": delta})), "sends the extras"),
        (
            part(
                "objective", parts.Algorithm, finish=lambda s, start, delta, w: parts.Finish(start.vector.add_(delta))
            ),
            "its finish changed start.vector in place",
        ),
        (part("objective", Drift, offset=lambda s, start: start.extras["tasks"].add_(1)), "changed start.extras"),
        (part("objective", Drift, merge=lambda *arguments: None), "gives None as its extras"),
        (part("objective", parts.Objective, penalty=lambda s, weights, start: 0.1), "penalty is a plain number"),
        (part("objective", parts.Algorithm, offset=lambda self, start: 0.5), "its offset is 0.5"),
        (part("clustering", parts.Clustering, assign=lambda s, c, cohort: [0]), "1 clusters to 10 clients"),
        (part("clustering", parts.Clustering, assign=lambda s, c, cohort: "a" * 10), "in 'a'"),
        (part("clustering", parts.Clustering, assign=lambda s, c, cohort: c.label_counts(cohort)), "label_noise"),
    ],
)
def test_a_mistake_in_the_run_is_named(simulate, settings, message):
    with pytest.raises(fedplat.RunError, match=message):
        simulate(settings)
