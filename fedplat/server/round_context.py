"""The bookkeeping around one round: what each part is told, which clients are free, and where a new model goes."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
from torch import Tensor

from fedplat.clients.algorithms.stage import AlgorithmStage
from fedplat.compression import rounded
from fedplat.compression.wire_codec import Dense
from fedplat.core.census import Census
from fedplat.core.context import Context, Traffic
from fedplat.core.errors import DivergedError
from fedplat.core.free_clients import FreeClients
from fedplat.core.messages import Account, Plan, Task
from fedplat.core.run_format import Outcome
from fedplat.core.weights import Weights, as_buffers, extras_in
from fedplat.pipeline.downlink import Downlink
from fedplat.server import part_checks
from fedplat.server.copies import Copies
from fedplat.server.round_records import RoundResult
from fedplat.server.state import Server, ServerState, state_name
from fedplat.strategies.clustering.base import ClusterContext, Clustering, Group

_SAME_S = 1e-9
_FAILED = Outcome.DROPPED, Outcome.REFUSED


class RoundContext:
    def __init__(self, server: Server, state: ServerState) -> None:
        self.server, self.state, self.number = server, state, state.round + 1
        strategy, transport = server.strategy, server.transport
        self.start_s = transport.now()
        #: Under an asynchronous schedule, the mean time that a place at work has stood empty.
        self.idle_s = 0.0 if strategy.schedule.is_asynchronous else None
        self.downlink = Downlink(strategy.downlink, state.weights, server.seed, state.parts["downlink"])
        self.weights: dict[int, float] = {}
        self._precisions = self.downlink.precisions()
        self._traffic = replace(self._traffic_at(1.0), narrower={w: self._traffic_at(w) for w in server.narrower})
        self.rounds_per_pass = max(len(transport.enrolled()) / server.clients_per_round, 1.0)
        self._in_flight_bytes = state.in_flight.down_bytes

    def _traffic_at(self, width: float) -> Traffic:
        _, layout, up_bytes, flops_share = self.server.at_width(width)
        lengths = {bits: rounded.expected_bytes(layout.shapes, bits) + layout.buffer_bytes for bits in self._precisions}
        full = lengths[self._bits(None)] if lengths else Dense().upload_bytes(layout)
        return Traffic(
            model_bytes=full,
            down_bytes=self.downlink.size if width == 1 and not lengths else lambda client: full,
            up_bytes=up_bytes,
            is_adjustable=self.server.strategy.codec.is_adjustable,
            buffer_bytes=layout.buffer_bytes,
            rounded_bytes=lengths,
            flops_share=flops_share,
        )

    def _bits(self, wanted: int | None) -> int:
        least, most = self._precisions[0], self._precisions[-1]
        return most if wanted is None else int(min(max(wanted, least), most))

    def note_weights(self, selected: Sequence[int]) -> None:
        """Any that the selector gives to the clients that it has just chosen."""
        if weights := self.server.strategy.selector.weights(self.context("selector"), selected):
            self.weights.update(zip(selected, weights, strict=True))

    def within_reach(self, plans: dict[int, Plan]) -> dict[int, Plan]:
        """With widths that exist and fit each client's memory, and precisions that the downlink allows."""
        server = self.server
        if server.assigned is not None:
            return plans
        if not (
            server.narrower or self._precisions or any(p.width < 1 or p.down_bits is not None for p in plans.values())
        ):
            return plans
        widths = [1.0, *server.narrower]
        widest = server.transport.population.widths(list(plans)) if server.narrower else [1.0] * len(plans)
        for (client, plan), most in zip(plans.items(), widest, strict=True):
            width = next((own for own in widths if own <= min(plan.width, most)), widths[-1])
            bits = self._bits(plan.down_bits) if self._precisions else None
            if (width, bits) != (plan.width, plan.down_bits):
                plans[client] = replace(plan, width=width, down_bits=bits)
        return plans

    def context(self, part: str, cluster: int | None = None, turn: int = 0, staleness: float = 0.0) -> Context:
        server = self.server
        return Context(
            round=self.number,
            seed=server.seed,
            train=server.train,
            population=server.transport.population,
            state=self.state.parts[state_name(part, cluster)],
            deadline_s=server.strategy.schedule.longest_s,
            traffic=self._traffic,
            turn=turn,
            staleness=staleness,
            rounds_per_pass=self.rounds_per_pass,
            may_span=server.strategy.schedule.is_asynchronous,
        )

    def cluster_context(self) -> ClusterContext:
        has_labels = self.server.strategy.clustering.label_noise is not None
        return ClusterContext(
            **vars(self.context("clustering")),
            clusters=self.state.clusters,
            model=self.state.weights,
            clients=self.server.clients,
            clients_per_round=self.server.clients_per_round,
            _reported=self.server.transport.label_counts if has_labels else None,
            edge_of=self.server.transport.edge_of,
            network=self.server.network,
        )

    def vacancies(self, ended: Sequence[Task]) -> tuple[FreeClients, int]:
        """The clients that could take a task now, and how many of them to select.

        A client takes no new task until the round in which its last one `ended` is over.
        """
        server, in_flight = self.server, self.state.in_flight
        if server.assigned is not None:
            return FreeClients(np.sort(server.assigned)), len(server.assigned)
        if not ended:
            in_flight.resume(Copies(server).submit)
        taken = {*in_flight.tasks, *in_flight.benched, *(task.client for task in ended)}
        free = FreeClients(server.transport.available(), np.fromiter(taken, np.int64, len(taken)))
        schedule, now_s = server.strategy.schedule, server.transport.now()
        at_work = sum(schedule.due_s(task) > now_s + _SAME_S for task in in_flight.tasks.values())
        places = schedule.cohort_size(server.clients_per_round) - at_work
        return free, max(min(places, len(free)), 0)

    def extended(self, selected: list[int], free: FreeClients) -> list[int]:
        """The cohort, with any clients that the clustering adds. Only one that may do so is shown all who are free."""
        if type(clustering := self.server.strategy.clustering).extend is Clustering.extend:
            return selected
        return clustering.extend(self.cluster_context(), selected, free.array)

    def model_of(self, group: Group) -> Weights:
        if group.start is not None:
            return group.start
        return self.state.weights if group.cluster is None else self.state.clusters.models[group.cluster]

    def merge_extras(self, model: Weights, means: dict[str, Tensor], used: Mapping[int, int]) -> dict[str, Tensor]:
        """The next model's buffers: the `means` of the clients' own, with the client algorithm's extras merged."""
        if not (extras := extras_in(model.buffers)):
            return means
        algorithm = self.server.strategy.objective
        merged = algorithm.merge(extras, extras_in(means), self._share(used))
        return means | as_buffers(AlgorithmStage(algorithm, self.server.train).checked_extras(extras, merged))

    def corrected(self, context: Context, delta: Tensor, model: Weights, used: Mapping[int, int]) -> Tensor:
        """The combined delta, once the client algorithm has had its say on the server."""
        if not (algorithm := self.server.strategy.objective).defines("correct"):
            return delta
        return part_checks.vector(algorithm.correct(context, delta, self._share(used)), model, "objective")

    def _share(self, used: Mapping[int, int]) -> float:
        """Of all clients' samples."""
        population, enrolled = self.server.transport.population, self.server.transport.enrolled()
        if isinstance(population, Census):
            total = population.total_samples(enrolled)
        else:
            total = sum(population.samples(enrolled.tolist()))
        gone = np.compress(~FreeClients(enrolled).holds(list(used)), list(used)).tolist()
        return sum(used.values()) / (total + sum(population.samples(gone)))

    def publish(self, group: Group, vector: Tensor, buffers: dict[str, Tensor]) -> None:
        """Make the next version of a group's model, as near to `vector` as the downlink's codec takes it."""
        vector = self.downlink.publish(vector, self.model_of(group).vector)
        # A finite sum settles it in a tenth of the time.
        if not (vector.sum().isfinite() or vector.isfinite().all()):
            raise DivergedError(f"the global model is not finite after round {self.number}")
        model = Weights(vector, buffers, self.model_of(group).version + 1)
        if group.cluster is None:
            self.state.weights = model
        else:
            self.state.clusters.models[group.cluster] = model

    def finish(self, accounts: Sequence[Account]) -> RoundResult:
        """Let the parts learn from the round, in the order of its groups and tasks, and not of their arrival."""
        server, state, whole = self.server, self.state, Account()
        end_s = server.transport.now()
        for account in accounts:
            whole.extend(account)
        self._observe(whole)
        clustering = server.strategy.clustering
        found = clustering.finish(self.cluster_context(), whole.records)
        clusters = None
        if state.clusters.models or clustering.has_edges:
            sizes = Counter(state.clusters.owners.values())
            clusters = len(sizes)
            if state.clusters.models:
                state.weights = state.clusters.models[min(sizes, key=lambda cluster: (-sizes[cluster], cluster))]
        state.round = self.number
        return RoundResult(
            round=self.number,
            lr=server.train.lr_at(self.number),
            start_s=self.start_s,
            end_s=end_s,
            idle_s=self.idle_s,
            account=whole,
            clustering={"clusters": clusters, "drifted": found.get("drifted", 0), "moved": found.get("moved", 0)},
            more_in_flight_bytes=state.in_flight.down_bytes - self._in_flight_bytes,
        )

    def _observe(self, account: Account) -> None:
        strategy = self.server.strategy
        for name, part in (("selector", strategy.selector), ("planner", strategy.planner)):
            part.observe(self.context(name), account.replies)
            for tasks, waited_s in account.late:
                part.observe_late(self.context(name), tasks, waited_s)
        losses = {record.client: record.loss for record in account.records if record.loss is not None}
        strategy.selector.observe_losses(self.context("selector"), losses)
        failed = {record.client for record in account.records if record.outcome in _FAILED}
        strategy.selector.observe_failed(self.context("selector"), sorted(failed - losses.keys()))
