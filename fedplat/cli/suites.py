"""`fedplat bench`."""

import json
import sys
from contextlib import redirect_stdout
from typing import TYPE_CHECKING, Annotated

import typer

from fedplat.cli.common import DryRun, Sets, set_layers
from fedplat.cli.terminal import complain, counted, say, show_table
from fedplat.core import run_format
from fedplat.core.errors import RunError, printable

if TYPE_CHECKING:
    from fedplat.suites.plan import Plan

_MOST_ROWS_SHOWN = 40


def bench(
    suite: Annotated[str, typer.Argument(help="A suite file, or a name from `fedplat list suites`.")],
    sets: Sets = None,
    out: Annotated[
        str | None, typer.Option(metavar="DIR", help="Runs that it has are kept. By default a new one under runs/.")
    ] = None,
    resume: Annotated[
        bool, typer.Option("--resume", help="With no --out, go on in the suite's latest folder.")
    ] = False,
    dry_run: DryRun = False,
    plan_only: Annotated[bool, typer.Option("--plan", help="Check the suite, show its plan, and stop.")] = False,
    jobs: Annotated[
        int | None, typer.Option(metavar="N", help="Runs at once. By default one for each core; 0: in this process.")
    ] = None,
    ray: Annotated[str | None, typer.Option(metavar="ADDRESS", help="Run on this Ray cluster.")] = None,
    cpus: Annotated[float | None, typer.Option(metavar="N", help="CPUs that each run asks Ray for.")] = None,
    gpus: Annotated[float | None, typer.Option(metavar="N", help="GPUs that each run asks Ray for.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print only the table, as JSON, on standard output.")] = False,
) -> None:
    """Run variants over a grid of settings, and compare them."""
    from fedplat.cli.progress import SuiteDisplay
    from fedplat.reports.suites.tables import Tables
    from fedplat.suites.plan import plan
    from fedplat.suites.run import Resources, run_suite

    with redirect_stdout(sys.stderr if as_json else sys.stdout):
        resources = Resources(jobs, ray, cpus, gpus)
        planned = plan(suite, set_layers(sets), dry_run)
        _show_plan(planned)
        if plan_only:
            return
        try:
            with SuiteDisplay(planned.runs) as display:
                comparison = run_suite(planned, out, resume, resources, display.started, display.ended)
        except KeyboardInterrupt as interrupt:
            interrupt.add_note(f"To go on, {'run' if out or resume else 'add --resume to'} the same command.")
            raise
    if as_json:
        say(json.dumps(comparison.rows, indent=2))
    else:
        tables = Tables.of(comparison)
        is_short = len(comparison.rows) <= _MOST_ROWS_SHOWN
        for table in [tables.full()] if is_short else [tables.winners(), tables.overall()]:
            show_table(table)
        say(f"Report: {comparison.path / run_format.REPORT}")
    if failed := [run for run in comparison.runs if run["error"]]:
        raise RunError(
            f"{len(failed):,} of {len(comparison.runs):,} runs failed, and are marked in the tables. The same command "
            f"{'' if out or resume else 'with --resume '}tries them again. The first: {failed[0]['error']}"
        )


def _show_plan(plan: "Plan") -> None:
    variants = [variant.name for variant in plan.suite.variants]
    cells = len(plan.entries) // len(variants)
    factors = f"{counted(cells, 'setting')} x {counted(len(variants), 'variant')} x {counted(len(plan.seeds), 'seed')}"
    tuning = f", and {plan.tuning_runs:,} to tune" if plan.tuning_runs else ""
    say(f"Plan: {counted(plan.runs, 'dry run' if plan.is_dry else 'run')} ({factors}{tuning}).")
    lists = [*plan.suite.axes.items(), ("variants", variants), ("seeds", plan.seeds)]
    if tuning:
        lists.append(("tuning seeds", plan.tune_seeds))
    for name, items in lists:
        say("  " + printable(f"{name}: {'; '.join(map(str, items))}"))
    for caveat in plan.caveats:
        complain(printable(caveat, 1000))
