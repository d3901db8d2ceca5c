from fedplat import parts


class ByDirection(parts.Clustering):
    """After some joint rounds, splits the clients in two by the way that their updates point."""

    split_round: int = 10

    def assign(self, context, cohort):
        return [context.state.get(client, 0) for client in cohort]

    def observe_updates(self, context, group, updates):
        if context.round == self.split_round:
            for work, delta in zip(updates.work, updates.deltas(), strict=True):
                first = context.state.setdefault("first", delta)
                context.state[work.client] = 0 if delta @ first > 0 else 1
