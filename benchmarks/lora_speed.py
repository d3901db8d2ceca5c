"""Times LoRA on MiniLM with 15 clients, in fedplat and in a plain loop over transformers and peft.

The model, the data and the training are those of lora_reviews.toml, at a constant rate and with no evaluation. A pass
over all the reviews takes minutes, so each client keeps only its first few. It needs Linux and the extra `pretrained`.
"""

from __future__ import annotations

import argparse
import tempfile
from pathlib import Path

import pandas as pd
import peft
import transformers
from peers import plain_loop
from peers.client import quickest_optimizer_form, with_optimizer_form
from peers.cores import CORES, matrix_rate, pin
from peers.results import LOOP, OURS, OURS_ON_TWO, Result, describe
from peers.workload import Workload
from torch import Tensor, nn

from fedplat.data.hub import ModelFiles

EXPERIMENT = Path(__file__).with_name("lora_reviews.toml")
TIMING_ONLY = {"train.cosine_rounds": "none", "evaluate.holdout": 0, "output.checkpoint_every": "none"}


class Classifier(nn.Module):
    """It trains what fedplat trains: each adapter's B, and the head. A batch is padded only to its longest text."""

    def __init__(self, folder: Path, rank: int) -> None:
        super().__init__()
        plain = transformers.AutoModelForSequenceClassification.from_pretrained(folder, num_labels=2)
        self.network = peft.get_peft_model(plain, peft.LoraConfig(task_type="SEQ_CLS", r=rank, lora_alpha=2 * rank))
        for name, parameter in self.network.named_parameters():
            parameter.requires_grad &= ".lora_A." not in name

    def forward(self, tokens: Tensor) -> Tensor:
        tokens = tokens[:, : int((tokens >= 0).sum(1).max())]
        return self.network(input_ids=tokens.clamp(min=0), attention_mask=(tokens >= 0).long()).logits


def compare(settings: dict[str, object], repeats: int, most_cores: int) -> Result:
    result = Result()
    for turn in range(repeats):
        workload = Workload(settings | {"seed": turn}, EXPERIMENT)
        model = workload.experiment.model
        job = workload.job(Classifier(ModelFiles(model.kind).folder(), model.lora.rank))
        result.round_flops = workload.round_flops
        for runner in (OURS, LOOP, OURS_ON_TWO)[: most_cores + 1]:
            pin(runner.cores, turn)
            result.rates[runner.cores].append(matrix_rate(workload.device))
            if runner == LOOP:
                timed = plain_loop.run(with_optimizer_form(job, quickest_optimizer_form(job)))
            else:
                timed = workload.run_fedplat(runner.cores)
            result.round_s[runner] += timed.round_s
    return result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the table of reviews, as for lora_reviews.py")
    parser.add_argument("--reviews", type=int, default=16, help="the most that a client keeps")
    parser.add_argument("--rounds", type=int, default=4, help="in a block; the first and last are not timed")
    parser.add_argument("--repeats", type=int, default=1)
    parser.add_argument("--cores", type=int, choices=range(1, len(CORES) + 1), default=1, help="2 adds fedplat on two")
    arguments = parser.parse_args()
    if min(arguments.repeats, arguments.reviews) < 1 or arguments.rounds < 3:
        parser.error("It takes at least 1 repeat, 1 review and 3 rounds to time anything.")
    if not arguments.data.is_file():
        parser.error(f"There is no file {arguments.data}.")
    transformers.logging.set_verbosity_error()
    with tempfile.TemporaryDirectory() as folder:
        table = pd.read_csv(arguments.data).groupby("category").head(arguments.reviews)
        table.to_csv(path := Path(folder, "reviews.csv"), index=False)
        settings = TIMING_ONLY | {"data.path": str(path), "rounds": arguments.rounds}
        result = compare(settings, arguments.repeats, arguments.cores)
    print(f"LoRA on MiniLM: {table['category'].nunique()} clients with {len(table)} reviews in all")
    print(describe(result))


if __name__ == "__main__":
    main()
