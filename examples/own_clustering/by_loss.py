from fedplat import parts


class ByLoss(parts.Clustering):
    """Moves a client on to the next cluster whenever its own cluster's model suits it badly."""

    clusters: int = 2
    #: The rounds in which nobody moves, while the models are still poor.
    warmup: int = 5
    max_loss: float = 1.5

    def assign(self, context, cohort):
        return [context.state.get(client, 0) for client in cohort]

    def observe_updates(self, context, group, updates):
        for work, loss in zip(updates.work, updates.losses.tolist(), strict=True):
            if context.round > self.warmup and loss > self.max_loss:
                context.state[work.client] = (group.cluster + 1) % self.clusters
