from fedplat import parts


class LongestWait(parts.Selector):
    """Takes the clients that were chosen longest ago, and breaks ties at random."""

    #: A client that replied late counts as chosen this many rounds later.
    rest: int = 2

    def select(self, context, available, count):
        shuffled = context.rng("ties").permutation(available).tolist()
        cohort = sorted(shuffled, key=lambda client: context.state.get(client, 0))[:count]
        context.state.update(dict.fromkeys(cohort, context.round))
        return cohort

    def observe_late(self, context, tasks, waited_s):
        context.state.update({task.client: context.round + self.rest for task in tasks})
