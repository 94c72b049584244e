"""Score the search on recorded tuning spaces, with no GPU. Usage: score_search.py SPACE.csv[.gz] ...

Each file has a column for each parameter, and time_ms, which is empty for a config that failed.
The score is the best time in the space over the best time found in 50 trials, averaged over 100 seeds.
"""

import csv
import gzip
import statistics
import sys

from rooftune.search import minimise


def score(path, trials=50, seeds=100):
    with (gzip.open if path.endswith(".gz") else open)(path, "rt", encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file))
    configs = [{name: int(value) for name, value in row.items() if name != "time_ms"} for row in rows]
    times = {tuple(c.values()): float(row["time_ms"] or "inf") for c, row in zip(configs, rows, strict=True)}
    found = (minimise(configs, lambda config: times[tuple(config.values())], trials, seed=s) for s in range(seeds))
    return statistics.fmean(min(times.values()) / result.cost for result in found)


if __name__ == "__main__":
    for path in sys.argv[1:]:
        print(f"{path}: {score(path):.3f}", flush=True)
