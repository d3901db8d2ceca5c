"""Times fedplat and its peers: a plain PyTorch loop, pfl-research, Flower's simulation and BlazeFL.

    python benchmarks/speed.py                                         # the speed workload
    python benchmarks/speed.py --models common-models --repeats 1

It needs Linux, two cores to itself, the extra `peers`, and `make blazefl`; the variable BLAZEFL may name another folder
for that environment. Blocks of rounds alternate between the simulators, so that all meet the same load on the machine.
A round is timed from one callback to the next, so fedplat's includes selection, planning, the clock, records and
checkpoints. The first and last rounds of a block are not timed. With three repeats or more, it exits with 1 if the
accuracies differ.

In the last table, a peer's column says how many times as fast fedplat is on the same cores. The limit is the plain
loop's time over that of the round's FLOPs at one core's matrix rate. The last two columns give what a second core
gains in fedplat, and in large matrix products.
"""

from __future__ import annotations

import argparse
import importlib.util
import sys
import tempfile
from pathlib import Path

from peers import blaze_fl
from peers.client import OPTIMIZER_FORMS, quickest_optimizer_form, with_optimizer_form
from peers.cores import CORES, matrix_rate, pin
from peers.results import ACCURACY_GAP, LEAST_SEEDS, OURS, Result, Runner, describe, summarise
from peers.rows import COMMON_FILE, GROUPS, ROWS, Row, write_common_data
from peers.workload import Workload

import fedplat
from fedplat.config.merge import flattened, parse_assignments

#: Each peer's module, and the numbers of cores that it is timed on.
PEERS = {
    "loop": ("plain_loop", [1]),
    "pfl": ("pfl_research", [1]),
    "flower": ("flower_simulation", [1, 2]),
    "blazefl": ("blaze_fl", [1, 2]),
}


def runners_of(peers: list[str], most_cores: int) -> list[Runner]:
    runners = []
    for cores in range(1, most_cores + 1):
        # fedplat goes first, since the way that it sets up the allocator also serves the peers in this process.
        runners += [OURS._replace(cores=cores), *(Runner(peer, cores) for peer in peers if cores in PEERS[peer][1])]
    return runners


def compare(
    name: str, file: Path, settings: dict[str, object], runners: list[Runner], repeats: int, form: str
) -> Result:
    result = Result()
    for turn in range(repeats):
        pin(1, turn)
        workload = Workload(settings | {"seed": turn}, file)
        job, result.round_flops = workload.job(), workload.round_flops
        if not turn:
            print(f"\n{name}: the first weights score {workload.accuracy(job.model, job.model.state_dict()):.1%}")
        for runner in runners:
            pin(runner.cores, turn)
            result.rates[runner.cores].append(matrix_rate(workload.device))
            if runner.simulator == OURS.simulator:
                timed = workload.run_fedplat(runner.cores)
            else:
                form = quickest_optimizer_form(job) if form == "quickest" else form
                peer = importlib.import_module(f"peers.{PEERS[runner.simulator][0]}")
                timed = peer.run(with_optimizer_form(job, form))
            result.round_s[runner] += timed.round_s
            result.accuracies[runner].append(workload.accuracy(job.model, timed.weights))
    if result.gains:
        print(f"  the peers take the {form} form of {job.optimizer_class.__name__}")
    print(describe(result), flush=True)
    return result


def settings_of(row: Row, overrides: dict[str, object], folder: Path) -> dict[str, object]:
    """Any files that they name are written to `folder`."""
    settings = row.settings | overrides
    if row.file == COMMON_FILE:
        write_common_data(folder)
        settings["data.path"] = str(folder)
    if row.head_start:
        run = fedplat.simulate(row.file, overrides=settings | {"rounds": row.head_start}, out=folder / "start")
        settings["train.start_from"] = str(run.path / "model.safetensors")
    return settings


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--models", nargs="+", choices=[*GROUPS, *ROWS], default=["speed"], help="workloads or rows")
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=list(PEERS))
    parser.add_argument("--repeats", type=int, default=4, help="blocks for each simulator, each with its own seed")
    parser.add_argument("--rounds", type=int, help="in a block; by default those of the workload's file")
    parser.add_argument("--cores", type=int, choices=[1, 2], default=2, help="1 leaves out all that takes two")
    parser.add_argument("--optimizer", choices=["quickest", *OPTIMIZER_FORMS], default="quickest", help="the peers'")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    arguments = parser.parse_args()
    overrides = flattened(parse_assignments(arguments.set))
    if arguments.rounds is not None:
        overrides["rounds"] = arguments.rounds
    is_on_cpu = overrides.get("engine.device", "cpu") == "cpu"
    most_cores = arguments.cores if is_on_cpu else 1
    if arguments.repeats < 1 or overrides.get("rounds", 3) < 3:
        parser.error("It takes at least 1 repeat and 3 rounds to time anything.")
    if most_cores > len(CORES):
        parser.error("This process has only one core. Add --cores 1.")
    if "pfl" in arguments.peers and not importlib.util.find_spec("pfl"):
        parser.error("pfl-research is missing. Run pip install '.[peers]', or leave it out of --peers.")
    if "blazefl" in arguments.peers and not (is_on_cpu and blaze_fl.PYTHON.exists()):
        cause = f"There is no {blaze_fl.PYTHON}. Run make blazefl, or leave" if is_on_cpu else "On a GPU, leave"
        parser.error(f"{cause} blazefl out of --peers.")

    runners, results = runners_of(arguments.peers, most_cores), {}
    for name in [row for asked in arguments.models for row in GROUPS.get(asked, [asked])]:
        with tempfile.TemporaryDirectory() as folder:
            settings = settings_of(ROWS[name], overrides, Path(folder))
            results[name] = compare(name, ROWS[name].file, settings, runners, arguments.repeats, arguments.optimizer)
    print(f"\n{summarise(results)}")
    if arguments.repeats < LEAST_SEEDS:
        print(f"The accuracies were not compared, which takes --repeats {LEAST_SEEDS}.")
    elif apart := [name for name, result in results.items() if not result.accuracies_agree]:
        sys.exit(f"The accuracies differ by more than {ACCURACY_GAP:.0%} and the seeds' noise with {', '.join(apart)}.")


if __name__ == "__main__":
    main()
