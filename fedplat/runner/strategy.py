"""Expands an experiment's settings into the update pipeline and the server that the round loop runs."""

from __future__ import annotations

from dataclasses import replace

from fedplat.clients.algorithms.stage import AlgorithmStage
from fedplat.clients.engines.base import LocalTraining
from fedplat.clients.engines.batched import codec_loops
from fedplat.clients.personal.state import OwnStage
from fedplat.compression.loops import PORTABLE
from fedplat.config.experiment import Experiment
from fedplat.core.transport import Transport
from fedplat.core.weights import Layout
from fedplat.data.views import View
from fedplat.models.windows import Windows
from fedplat.pipeline.attack import Tamper
from fedplat.pipeline.base import Pipeline, Stage
from fedplat.pipeline.encode import Encode
from fedplat.pipeline.move_residual import MoveResidual
from fedplat.runner import secure
from fedplat.runner.privacy import private_server
from fedplat.runner.variants import Variant
from fedplat.secure.protocol.messages import KEYS_BYTES
from fedplat.secure.protocol.participant import Trust
from fedplat.secure.settings import Masks
from fedplat.server.edges import EdgeTransport, RelayTime, as_root
from fedplat.server.state import Server, ServerState, Shape
from fedplat.simulation.edges import SimulatedEdges
from fedplat.simulation.transport import SimulatedTransport
from fedplat.strategies.privacy import ClipAndNoise


def pipeline_of(
    experiment: Experiment,
    local: LocalTraining,
    is_simulated: bool = False,
    windows: Windows | None = None,
    trust: Trust | None = None,
) -> Pipeline:
    """The stages, in the order in which a client runs them."""
    codec, algorithm, data = experiment.strategy_at_work.codec, local.algorithm, local.data
    stages: list[Stage] = [OwnStage()] if local.keeps_own else []
    if isinstance(data, View) and data.attackers and experiment.attack.changes_updates:
        stages.append(Tamper(data.attackers))
    if algorithm.defines("finish") or algorithm.defines("train") or local.layout.extras:
        stages.append(AlgorithmStage(algorithm, local.settings))
    if experiment.strategy_at_work.secure.is_on:
        # It clips, adds noise and encodes by itself.
        return Pipeline([*stages, secure.stage_of(experiment, local, is_simulated, trust)])
    if experiment.privacy.is_on:
        stages.append(ClipAndNoise(experiment.privacy, experiment.wanted))
    if windows and codec.feedback:
        stages.append(MoveResidual(windows))
    # A client that keeps state must be trained whether or not it replies in time, as a real one is.
    if algorithm.keeps_state or not codec.is_plain:
        # A real server reads bytes from the network, and those never reach C.
        loops = codec_loops.quickest() if is_simulated and experiment.engine.kernels != "portable" else PORTABLE
        stages.append(Encode(codec, local.layout.sizes, local.seed, loops, is_simulated))
    return Pipeline(stages)


def upload_bytes(experiment: Experiment, layout: Layout) -> int:
    """About how long the reply to a task is. Under secure aggregation the update follows in a later exchange."""
    strategy = experiment.strategy_at_work
    return KEYS_BYTES if strategy.secure.is_on else strategy.codec.upload_bytes(layout)


def server_of(
    experiment: Experiment, local: LocalTraining, transport: Transport, whole: Variant | None = None
) -> Server:
    """A server that talks to the clients themselves. It has any narrow models that `whole` has."""
    strategy, narrower = experiment.strategy_at_work, {}
    is_simulated = isinstance(transport, SimulatedTransport)
    for width, narrow in whole.narrower.items() if whole else ():
        layout, flops = narrow.local.layout, whole.cost.sample_flops if whole else 0.0
        share = narrow.cost.sample_flops / flops if flops and narrow.cost.sample_flops else 1.0
        narrower[width] = Shape(
            pipeline_of(experiment, narrow.local, is_simulated), layout, strategy.codec.upload_bytes(layout), share
        )
    server = Server(
        strategy=strategy,
        pipeline=pipeline_of(experiment, local, is_simulated),
        transport=transport,
        layout=local.layout,
        train=experiment.train,
        seed=experiment.seed,
        clients=experiment.data.clients,
        clients_per_round=experiment.wanted,
        up_bytes=upload_bytes(experiment, local.layout),
        narrower=narrower,
        windows=whole.windows if whole else None,
        # Real clients' scores come as one, from a sum that has seen to this.
        least_scores=strategy.secure.min_clients if is_simulated and isinstance(strategy.secure, Masks) else 1,
    )
    return private_server(server) if experiment.privacy.is_on else server


def with_edges(
    server: Server, state: ServerState, relay_s: RelayTime | None = None, edges: SimulatedEdges | None = None
) -> Server:
    """If its clustering has edges, the root of those, which then run in this process."""
    if not server.strategy.clustering.has_edges:
        return server
    transport = EdgeTransport(server, state, relay_s, edges.lost_after_s if edges else None)
    return as_root(replace(server, transport=transport, network=edges))
