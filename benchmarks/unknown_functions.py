"""Fit unknown functions, and constants from image sequences, and tabulate the errors, the coverage and the CPU time.

Each realisation of the noise gets a complete fit from the same initial guess.
"""

import argparse
import os
import tempfile
from pathlib import Path

from stfe.lab import store
from stfe.lab.bench import Lab
from stfe.lab.function_fits import CASES, DRAW_COUNTS, FunctionFitStudy


def main() -> None:
    """Run the command."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", choices=CASES, help="the cases; by default all")
    parser.add_argument("--draws", type=int, help="the number of realisations; by default that of notebook 22")
    parser.add_argument("--missing", action="store_true", help="compute only the fits that data/ lacks")
    parser.add_argument("--store", action="store_true", help="add the results to data/")
    arguments = parser.parse_args()
    draw_counts = {CASES[name]: arguments.draws or DRAW_COUNTS[CASES[name]] for name in arguments.names or CASES}
    with tempfile.TemporaryDirectory() as cache_directory:
        os.environ["STFE_CACHE"] = cache_directory
        try:
            print(FunctionFitStudy(Lab("full", retrain=not arguments.missing)).tabulate_accuracy(draw_counts))
        finally:  # finished fits are kept if a later one fails or is interrupted
            if arguments.store:
                store.publish_entries(Path(cache_directory))


if __name__ == "__main__":
    main()
