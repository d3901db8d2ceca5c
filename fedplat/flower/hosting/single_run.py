"""The part of Flower's `Grid` that is about its run."""

from __future__ import annotations

from flwr.app import Context, Message, RecordDict
from flwr.serverapp import Grid

from fedplat.flower import internals
from fedplat.flower.internals import Run


class SingleRunGrid(Grid):
    def __init__(self, run: Run) -> None:
        self.set_run(run)
        #: What Flower would pass to a ServerApp beside the grid.
        self.context = Context(run.run_id, internals.SUPERLINK_NODE_ID, {}, RecordDict(), {})

    def set_run(self, run: Run) -> None:
        self._run = run
        internals.speak_as_server(run.run_id)

    @property
    def run(self) -> Run:
        return self._run

    def create_message(
        self, content: RecordDict, message_type: str, dst_node_id: int, group_id: str, ttl: float | None = None
    ) -> Message:
        return Message(content, dst_node_id, message_type, ttl=ttl, group_id=group_id)
