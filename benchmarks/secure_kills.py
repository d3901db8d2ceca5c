"""Four hospitals train as real processes under secure aggregation, and one is killed in each exchange in turn.

    python benchmarks/secure_kills.py FOLDER

FOLDER has the four tables of the UCI heart disease data, as for own_data.py. Each process is the product's, with a
witness added: a site stores what it would have sent with no masks, and the server the sum that it unmasked. In the
last such round two sites are killed, which is more than four can withstand.
"""

from __future__ import annotations

import argparse
import json
import logging
import multiprocessing
import os
import pickle
import shutil
import signal
import sys
import tempfile
import time
from pathlib import Path

from own_data import COLUMNS

import fedplat

#: By round: the exchange, and the sites that are killed when its request comes.
KILLS = {2: (0, {0}), 4: (1, {1}), 6: (2, {2}), 8: (3, {3}), 10: (2, {0, 1})}
ROUNDS = 12
EXPERIMENT = {
    "rounds": ROUNDS,
    "data": {"kind": "table", "clients": 4, "columns": COLUMNS, "label": "num"},
    "data.classes": {"healthy": [0], "disease": [1, 2, 3, 4]},
    "model": {"kind": "mlp", "hidden": [64]},
    "strategy": "secure",
    "deploy": {"min_clients": 4, "silence_s": 2, "wait_s": 120},
    "output.report": False,
}


def logging_to(path: Path) -> None:
    logging.basicConfig(filename=path, level=logging.DEBUG)
    for stream in (sys.stdout, sys.stderr):
        os.dup2(os.open(path, os.O_WRONLY | os.O_APPEND), stream.fileno())


def site(folder: Path, number: int, table: Path, address: str) -> None:
    from fedplat.secure.mean_code import MeanCode
    from fedplat.secure.stage import SecureSum

    logging_to(folder / f"site-{number}.log")
    send, answer, vector = SecureSum.send, SecureSum.answer, MeanCode.vector

    def maybe_die(task) -> None:
        exchange, sites = KILLS.get(task.round, (None, ()))
        if task.exchange == exchange and number in sites:
            os.kill(os.getpid(), signal.SIGKILL)

    def witnessed(code, update, seat):
        own, left_out = vector(code, update, seat)
        seen = {"delta": update.delta.tobytes(), "packed": own.packed(), "loss": update.loss, "form": own.form}
        (folder / "witness" / f"{seat.stream}-{number}").write_bytes(pickle.dumps(seen))
        return own, left_out

    SecureSum.send = lambda stage, chunk: maybe_die(chunk.tasks[0]) or send(stage, chunk)
    SecureSum.answer = lambda stage, task, pending: maybe_die(task) or answer(stage, task, pending)
    MeanCode.vector = witnessed
    own = {"deploy.identity": folder / f"identity-{number}", "deploy.roster": folder / "roster"}
    fedplat.join(EXPERIMENT, overrides=own, number=number, data=table, server=address, state=folder / f"site-{number}")


def server(folder: Path) -> None:
    from fedplat.secure.receiver import SumReceiver

    logging_to(folder / "server" / "log")
    requests = SumReceiver.requests

    def witnessed(receiver, replies):
        """All that it was sent, and its folder as it is in each exchange, are searched too."""
        round, kept = receiver._context.round, Path(tempfile.mkdtemp(dir=folder / "server"))
        shutil.copytree(folder / "server" / "run", kept / "run", ignore=shutil.ignore_patterns("*.tmp", ".*"))
        (kept / "heard").write_bytes(b"".join(bytes(reply.upload.payload) for reply in replies))
        asked, collector = requests(receiver, replies), receiver._collector
        if collector.total is not None:
            (folder / "witness" / f"{round}-sum").write_bytes(
                pickle.dumps((collector.included, collector.total.packed()))
            )
        return asked

    SumReceiver.requests = witnessed
    fedplat.serve(EXPERIMENT, out=folder / "server" / "run", listen="127.0.0.1:0")


def train(folder: Path, tables: list[Path]) -> int:
    """Starts a site again whenever it has been killed, and counts those times."""
    spawn, status, kills = multiprocessing.get_context("spawn"), folder / "server" / "run" / "status.json", 0

    def started(target, *arguments):
        (process := spawn.Process(target=target, args=(folder, *arguments), daemon=True)).start()
        return process

    hub = started(server)
    while hub.is_alive() and not status.exists():
        time.sleep(0.1)
    address = json.loads(status.read_text())["address"]
    sites = [started(site, number, table, address) for number, table in enumerate(tables)]
    while hub.is_alive():
        for number in (number for number, process in enumerate(sites) if process.exitcode == -signal.SIGKILL):
            sites[number], kills = started(site, number, tables[number], address), kills + 1
        time.sleep(0.1)
    if hub.exitcode:
        raise SystemExit((folder / "server" / "log").read_text()[-2000:])
    return kills


def traces(seen: dict) -> list[bytes]:
    """Stretches of a site's delta and of its vector, and its loss as it would be written."""
    stretches = [seen[key][at : at + 16] for key in ("delta", "packed") for at in range(0, 1024, 64)]
    return [*(one for one in stretches if len(set(one)) > 8), repr(seen["loss"])[:10].encode()]


def contents(folder: Path) -> bytes:
    return b"".join(path.read_bytes() for path in folder.rglob("*") if path.is_file())


def main() -> None:
    from fedplat.secure.protocol.ring import Vector

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("tables", type=Path)
    tables = sorted(parser.parse_args().tables.resolve().glob("*.csv"))
    with tempfile.TemporaryDirectory() as name:
        for own in ("server", "witness"):
            (Path(name) / own).mkdir()
        folder, faults = Path(name), 0
        (folder / "roster").write_text("\n".join(fedplat.make_identity(folder / f"identity-{n}") for n in range(4)))
        kills, run = train(folder, tables), fedplat.load_run(folder / "server" / "run")
        seen = {path.name: pickle.loads(path.read_bytes()) for path in (folder / "witness").iterdir()}  # noqa: S301
        for record in run.rounds:
            round, verdict = record["round"], "void"
            if f"{round}-sum" in seen:
                included, packed = seen[f"{round}-sum"]
                total = Vector(form := seen[f"{round}-{included[0]}"]["form"])
                for number in included:
                    total.add(Vector.unpacked(form, seen[f"{round}-{number}"]["packed"]))
                faults += (is_wrong := total.packed() != packed or record["aggregated"] not in (0, len(included)))
                verdict = f"the sum is {'NOT ' * is_wrong}exactly that of sites {included}"
            if round in KILLS or record["void"]:
                print(f"round {round}, killed {KILLS.get(round)}: {verdict}; {record['aggregated']} updates used")
        wanted = [trace for name, own in seen.items() if "sum" not in name for trace in traces(own)]
        on_server, on_sites = contents(folder / "server"), b"".join(contents(folder / f"site-{n}") for n in range(4))
        leaks, control = (
            sum(trace in place for trace in wanted) for place in (on_server, on_sites + contents(folder / "witness"))
        )
        print(f"{kills} kills, {faults} wrong sums in {len(run.rounds)} rounds; accuracy {run.summary['accuracy']:.1%}")
        print(f"Of {len(wanted):,} traces of single updates, {leaks} are in the server's {len(on_server):,} bytes.")
        print(f"The same search finds {control:,} among the sites' files and the witness's.")
    if faults or leaks or not control:
        raise SystemExit(1)


if __name__ == "__main__":
    main()
