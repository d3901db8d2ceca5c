import torch
from torch.nn import functional

from fedplat import parts


class Moon(parts.Algorithm):
    """MOON (Li, He and Song, 2021): features should be like the global model's, and unlike the client's last ones."""

    mu: float = 1.0
    temperature: float = 0.5

    def train(self, task):
        shared = task.frozen(task.start.vector)
        last = task.frozen(task.start.kept.get("last", task.start.vector))
        optimizer = torch.optim.SGD(task.module.parameters(), task.work.lr, momentum=0.9)
        for inputs, labels in task.batches():
            # The module is an nn.Sequential, and its last layer is the classifier.
            features = task.module[:-1](inputs)
            loss = task.loss(task.module[-1](features), labels)
            likeness = [functional.cosine_similarity(features, other[:-1](inputs)) for other in (shared, last)]
            contrast = -functional.log_softmax(torch.stack(likeness) / self.temperature, dim=0)[0].mean()
            optimizer.zero_grad()
            (loss + self.mu * contrast).backward()
            optimizer.step()
            yield loss

    def finish(self, start, delta, work):
        return parts.Finish(delta, keep={"last": start.vector + delta})
