"""Time fedward and a peer in turn, on one thread a process.

    python benchmarks/run.py [--json] [NAME...]

`ours` and `peer` are median seconds. `ratio` is the peer's time over ours, and `spread` its lowest and highest value
over the turns.
"""

import argparse
import json
import os
import statistics
import time

os.environ["OMP_NUM_THREADS"] = "1"

import encrypted_sum
import private_step
import round_overhead

ROWS = {**private_step.ROWS, **encrypted_sum.ROWS, **round_overhead.ROWS}
TURNS = 7


def seconds(action):
    """An action that times itself returns the seconds."""
    start = time.perf_counter()
    own = action()
    return own if isinstance(own, float) else time.perf_counter() - start


def measure(name, size):
    with ROWS[name](size) as (ours, peer):
        ours(), peer()
        turns = [(seconds(ours), seconds(peer)) for _ in range(TURNS)]
    ratios = [peer / ours for ours, peer in turns]
    ours, peer = map(statistics.median, zip(*turns, strict=True))
    spread = [min(ratios), max(ratios)]
    return {"name": name, "input": size, "ours": ours, "peer": peer, "ratio": peer / ours, "spread": spread}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(ROWS))
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    if unknown := set(options.names) - set(ROWS):
        parser.error(f"no such benchmark: {unknown.pop()}")
    rows = []
    for name in options.names or ROWS:
        for size in ("small", "large"):
            rows.append(row := measure(name, size))
            if not options.json:
                print(
                    f"{name:<26}{size:<7}ours {row['ours'] * 1000:8.1f} ms  peer {row['peer'] * 1000:8.1f} ms  "
                    f"ratio {row['ratio']:.2f} ({row['spread'][0]:.2f} to {row['spread'][1]:.2f})",
                    flush=True,
                )
    if options.json:
        print(json.dumps(rows))


if __name__ == "__main__":
    main()
