from fedplat import parts


class ClientMomentum(parts.Algorithm):
    """Each client adds a share of its last update to its next one."""

    beta: float = 0.5

    def finish(self, start, delta, work):
        if "last" in start.kept:
            delta = delta + self.beta * start.kept["last"]
        return parts.Finish(delta, keep={"last": delta})
