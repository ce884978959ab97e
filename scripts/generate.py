"""Write the files that are derived from the code. A test fails when one is out of date.

.venv/bin/python scripts/generate.py
"""

import json
import os
from pathlib import Path

from sparkbuild import DEFAULT_RECIPE, paths
from sparkbuild.image.plan import make_plan
from sparkbuild.recipe.loader import load_recipe
from sparkbuild.recipe.model import json_schema


def generated() -> dict[Path, str]:
    return {
        paths.DATA / "Dockerfile": make_plan(load_recipe(DEFAULT_RECIPE)).dockerfile,
        paths.DATA / "recipes/schema.json": json.dumps(json_schema(), indent=2) + "\n",
    }


if __name__ == "__main__":
    os.environ.pop("SPARKBUILD_BOOTSTRAPPED_BASE", None)
    for path, text in generated().items():
        path.write_text(text)
