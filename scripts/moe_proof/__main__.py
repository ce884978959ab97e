"""Prove FlashInfer's MoE module, as our patches leave it.

    PYTHONPATH=src:scripts python -m moe_proof FOLDER parts layer

parts  compiles the whole module and each part for a GB10, and compares their cost and their code.
layer  runs the whole MoE layer on a Hopper or an SM12x GPU, for every tactic that we add.

It needs nvcc 13, ninja and torch 2.11 or newer. A new FOLDER is first filled with FlashInfer, which
also needs sparkbuild installed. With no proof named, it stops there.
"""

import argparse
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from moe_proof import layer, parts, trees

PROOFS = {"layer": layer.prove, "parts": parts.prove}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=lambda text: Path(text).resolve())
    parser.add_argument("proofs", nargs="*", choices=list(PROOFS))
    options = parser.parse_args()
    if not options.folder.exists():
        trees.prepare(options.folder)
    with ThreadPoolExecutor() as pool:
        running = [pool.submit(PROOFS[name], options.folder) for name in options.proofs]
    if not all(proof.result() for proof in running):
        sys.exit("Some results were not as they must be.")


if __name__ == "__main__":
    main()
