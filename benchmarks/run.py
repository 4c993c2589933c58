"""Time fedward and a peer in turn, on one thread a process.

    python benchmarks/run.py [--json] [NAME...]

`ours` and `peer` are median seconds. `ratio` is the peer's time over ours, and `spread` its lowest and highest value
over the turns.
"""

import argparse
import json
import os
import statistics
import sys
import time

if __name__ == "__main__":  # a spawned process imports this file too, and keeps the threads that it was given
    os.environ["OMP_NUM_THREADS"] = os.environ["OPENBLAS_NUM_THREADS"] = "1"

import encrypted_sum
import gan_step
import image_features
import ms_run
import private_step
import round_overhead
import table_run
import two_cores

# A row is a context manager of the input's size. It yields our action, the peer's, and perhaps a dict of more fields,
# which the actions may still fill. Among them, `turns` and `warm_up` replace the defaults.
FILES = private_step, encrypted_sum, ms_run, table_run, round_overhead, gan_step, image_features, two_cores
ROWS = {name: row for file in FILES for name, row in file.ROWS.items()}
DEFAULTS = {"turns": 7, "warm_up": True}


def seconds(action):
    """An action that times itself returns the seconds."""
    start = time.perf_counter()
    own = action()
    return own if isinstance(own, float) else time.perf_counter() - start


def measure(name, size):
    with ROWS[name](size) as (ours, peer, *more):
        manner = DEFAULTS | dict(*more)
        if manner["warm_up"]:
            ours(), peer()
        turns = [(seconds(ours), seconds(peer)) for _ in range(manner["turns"])]
    ratios = [peer / ours for ours, peer in turns]
    ours, peer = map(statistics.median, zip(*turns, strict=True))
    times = {"ours": ours, "peer": peer, "ratio": peer / ours, "spread": [min(ratios), max(ratios)]}
    return {"name": name, "input": size} | times | manner | dict(*more)


def as_text(*, name, input, ours, peer, ratio, spread, warm_up, **more):
    fields = ", ".join(f"{key} {round(value, 1) if isinstance(value, float) else value}" for key, value in more.items())
    return (
        f"{name:<26}{input:<7}ours {ours * 1000:9.1f} ms  peer {peer * 1000:9.1f} ms  "
        f"ratio {ratio:.2f} ({spread[0]:.2f} to {spread[1]:.2f})  {fields}"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(ROWS))
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    if unknown := set(options.names) - set(ROWS):
        parser.error(f"no such benchmark: {unknown.pop()}")
    with os.fdopen(os.dup(sys.stdout.fileno()), "w") as results:
        os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # whatever a library or a child prints is not a result
        rows = []
        for name in options.names or ROWS:
            if unset := [variable for variable in table_run.NEEDS.get(name, ()) if variable not in os.environ]:
                print(f"{name} is left out: it needs {' and '.join(unset)}. See {name}.py.", file=sys.stderr)
                continue
            for size in ("small", "large"):
                rows.append(measure(name, size))
                print(as_text(**rows[-1]), file=sys.stderr if options.json else results, flush=True)
        if options.json:
            print(json.dumps(rows), file=results)


if __name__ == "__main__":
    main()
