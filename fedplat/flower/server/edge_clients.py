"""An edge's transport to its own clients, some of which may come from other edges or leave for them."""

from __future__ import annotations

import logging
from collections.abc import Iterable, Mapping

from fedplat.core.errors import MessageError
from fedplat.flower.protocol import messages
from fedplat.flower.protocol.content import (
    content_of,
    pack,
)
from fedplat.flower.protocol.edges import MOVE, Move, Use
from fedplat.flower.protocol.messages import Farewell
from fedplat.flower.server.messenger import Envelope
from fedplat.flower.server.transport import FlowerTransport

events = logging.getLogger("fedplat.events")


class EdgeClients(FlowerTransport):
    def note_uses(self, uses: Iterable[Use]) -> None:
        """The root's word on when these clients' updates were last used, which may have been at another edge."""
        self._used_rounds = self._used_rounds | {client: (round, inner) for client, round, inner in uses}

    def send_away(self, targets: Mapping[int, int]) -> list[int]:
        """Tell clients to move to these edges. Gives those that are on their way."""
        members, leaving = self.roster.members, list[int]()
        nodes = {client: members[client].node or 0 for client in self.present if client in targets}
        orders = {node: pack(Move(edge=targets[client])) for client, node in nodes.items()}
        answers = self._messenger.ask(MOVE, orders, self._settings.move_s)
        for client, node in nodes.items():
            try:
                content_of(answers.get(node))
            except MessageError as error:
                events.warning("Client %d did not move to edge %d: %s.", client, targets[client], error)
            else:
                events.info("Client %d is moving to edge %d.", client, targets[client])
                self.roster.greet_again(node)
                leaving.append(client)
        return leaving

    def turn_away_strays(self, edge: int) -> None:
        """Refuse each client that lists this edge's address under another number, since moves go by number."""
        for client in self.present:
            member = self.roster.members[client]
            if member.introduction.edge not in (None, edge):
                reason = f"it lists this address as edge {member.introduction.edge}, and this is edge {edge}"
                events.warning("Refused client %d: %s.", client, reason)
                farewell = pack(Farewell(refusal=reason))
                self._messenger.send([Envelope(member.node or 0, messages.FAREWELL, farewell)])
                member.node = None
