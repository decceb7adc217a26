"""`python -m tests.simulation SEED` prints one seed's log. `FIRST END` lists the seeds of that range that fail."""

import argparse
import multiprocessing
import sys
import time
from collections import Counter, defaultdict

from tests.simulation.scenario import simulate


def show(seed):
    world = simulate(seed)
    for now, *entry in world.log:
        print(f"{now:12.6f}", *entry)
    return bool(world.failures)


def summary_of(seed):
    began = time.process_time()
    world = simulate(seed)
    return seed, world.failures, world.counts, time.process_time() - began


def survey(seeds, processes):
    failed, occurred, seconds = defaultdict(dict), Counter(), 0.0
    with multiprocessing.Pool(processes) as pool:
        for seed, failures, counts, cpu in pool.imap(summary_of, seeds, chunksize=20):
            for check, seen in failures:
                failed[check].setdefault(seed, seen)
            occurred.update(list(+counts))
            seconds += cpu
    print("Seeds with each event:", ", ".join(f"{what} {count}" for what, count in sorted(occurred.items())))
    for check, found in failed.items():
        print(f"\nFAILED in {len(found)}: {check}. Seeds:", *found)
        for seed in list(found)[:3]:
            print(f"  {seed}: {found[seed]}")
    count = len(set().union(*failed.values()))
    print(f"\n{count} of {len(seeds):,} seeds failed. A seed took {1000 * seconds / len(seeds):.0f} ms of CPU.")
    return bool(failed)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m tests.simulation", description=__doc__)
    parser.add_argument("first", type=int)
    parser.add_argument("end", type=int, nargs="?", help="the seed after the last")
    parser.add_argument("--processes", type=int, help="the default is one for each core")
    args = parser.parse_args()
    sys.exit(show(args.first) if args.end is None else survey(range(args.first, args.end), args.processes))
