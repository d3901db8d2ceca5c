"""The suite heterogeneity, as `fedplat` against the best rival of each setting.

--play FILE   adds the text model, on input.txt of the data set tinyshakespeare, from karpathy/char-rnn
"""

from __future__ import annotations

import math
from pathlib import Path
from statistics import geometric_mean

from suite_runs import options, print_row

import fedplat

OURS = "fedplat"

if __name__ == "__main__":
    parser = options(__doc__)
    parser.add_argument("--play", type=Path)
    arguments = parser.parse_args()
    rows = fedplat.bench("heterogeneity", out=arguments.out / "heterogeneity", jobs=arguments.jobs).rows
    if arguments.play:
        suite, out = Path(__file__).with_name("heterogeneity-text.toml"), arguments.out / "heterogeneity-text"
        text = fedplat.bench(suite, overrides={"data.path": arguments.play}, out=out, jobs=arguments.jobs)
        rows += [row | {"workload": "text", "fleet": "19x"} for row in text.rows]
    settings: dict[tuple[str, str], dict[str, float]] = {}
    for row in rows:
        # A mean is missing if any seed fell short of the target.
        settings.setdefault((row["workload"], row["fleet"]), {})[row["variant"]] = row["time_to_target_s"] or math.inf
    print_row("Workload", "Fleet", *next(iter(settings.values())), "Sooner than the best rival")
    gains = []
    for setting, times in settings.items():
        gains.append(min(time for name, time in times.items() if name != OURS) / times[OURS])
        print_row(
            *setting,
            *(f"{time:.1f} s" if time < math.inf else "not reached" for time in times.values()),
            f"{gains[-1]:.2f}x",
        )
    finite = [gain for gain in gains if 0 < gain < math.inf]
    print(f"First in {sum(gain > 1 for gain in gains)} of {len(gains)}; at worst {min(gains):.2f}x.")
    print(
        f"The geometric mean is {geometric_mean(finite):.2f}x, over the {len(finite)} in which both reached the target."
    )
