"""Rehearse the shipped recipes, and write the figures that `sparkbuild recipes` shows.

    .venv/bin/python scripts/rehearse_catalogue.py FOLDER [RECIPE ...] [--image IMAGE]

FOLDER has a folder ORG--NAME for each model, with its config.json and a text file SOURCE that says
where that is from. A SOURCE that starts with "Assembled" marks a configuration that was put
together from parts. Other people's files are not kept in this repository; recipes/figures.json
names the sources that were used last. A recipe whose model has no folder keeps the figures that it
has, as long as its settings are the same.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from dataclasses import asdict
from pathlib import Path
from typing import Any

from sparkbuild.launch.decision import decide
from sparkbuild.launch.memory import GIB, WORKSPACE
from sparkbuild.launch.new.checkpoint import WITHOUT_A_TOKENIZER
from sparkbuild.launch.options import Options
from sparkbuild.launch.rehearsal import reads
from sparkbuild.node.models import TOKENIZER
from sparkbuild.recipe import catalog, figures
from sparkbuild.recipe.loader import load_recipe
from sparkbuild.recipe.whole import Recipe

SPARKBUILD = Path(sys.executable).with_name("sparkbuild")


def rehearse(name: str, model: Path, image: str | None) -> dict[str, Any]:
    has_tokenizer = any(TOKENIZER.search(file.name) for file in model.iterdir())
    args = {} if has_tokenizer else WITHOUT_A_TOKENIZER
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "rehearsed.yaml")
        file.write_text(json.dumps({"extends": name, "model": str(model), "serve": {"args": args}}))
        command = [str(SPARKBUILD), "rehearse", str(file), "--json"]
        if image:
            command += ["--image", image]
        done = subprocess.run(command, stdout=subprocess.PIPE, check=False)
    return dict(json.loads(done.stdout))


def figures_from(answer: dict[str, Any], recipe: Recipe, source: str) -> figures.Figures:
    memory = answer["weights_gib"] + WORKSPACE / GIB + answer["kv_gib_per_sequence"]
    offer = answer["fewer_bytes"] or {}
    return figures.Figures(
        fingerprint=figures.fingerprint(recipe.settings),
        weights_gib=round(answer["weights_gib"], 1),
        kv_gib_per_sequence=round(answer["kv_gib_per_sequence"], 2),
        memory_gib=round(memory, 1),
        ceiling_tokens_per_second=answer["ceiling_tokens_per_second"],
        reads_fingerprint=reads.fingerprint(decide(Options(), recipe=recipe)),
        gb_per_token=answer["gb_per_token"],
        offered_args=offer.get("args"),
        offered_gb_per_token=offer.get("gb_per_token"),
        source=source,
        assembled=source.startswith("Assembled"),
    )


def save(results: dict[str, figures.Figures]) -> None:
    entries = {name: asdict(results[name]) for name in catalog.shipped() if name in results}
    figures.FILE.write_text(json.dumps(entries, indent=2) + "\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("recipes", nargs="*", help="by default, all")
    parser.add_argument("--image", help="rehearse on this image, and build none")
    options = parser.parse_args()

    recipes = {name: load_recipe(name) for name in catalog.shipped()}
    earlier = {name: figures.of(recipe.settings) for name, recipe in recipes.items()}
    results = {name: each for name, each in earlier.items() if each}
    save(results)
    failed = False
    for name in options.recipes or recipes:
        model = options.folder.resolve() / recipes[name].settings.model.replace("/", "--")
        if not (model / "SOURCE").is_file():
            continue
        answer = rehearse(name, model, options.image)
        if not (answer.get("accepted") and answer["fits"]):
            print(f"{name}: FAILED: {json.dumps(answer)}", flush=True)
            failed = True
            continue
        results[name] = figures_from(answer, recipes[name], (model / "SOURCE").read_text().strip())
        save(results)
        shown = (
            "backends",
            "module_kernels",
            "block_size",
            "full_sequences",
            "untried",
            "fewer_bytes",
        )
        print(f"{name}: {json.dumps({key: answer[key] for key in shown})}", flush=True)
    sys.exit(failed)


if __name__ == "__main__":
    main()
