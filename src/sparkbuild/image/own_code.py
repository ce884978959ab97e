"""Our own Python files, for a build step or a container to run.

They keep their package's layout under FOLDER, so that they import each other as they do here.
"""

import re
from functools import cache

from sparkbuild import paths

FOLDER = "/sparkbuild/sparkbuild"
# For a container on this machine to import all of them.
CONTAINER_OPTIONS = (
    f"--volume={paths.PACKAGE}/inside:{FOLDER}/inside:ro",
    f"--volume={paths.PACKAGE}/formats:{FOLDER}/formats:ro",
    "--env=PYTHONPATH=/sparkbuild",
)
# Parsing the files would take longer than the rest of a plan. A test imports each step's files.
IMPORT = re.compile(r"(?m)^ *from sparkbuild([\w.]*) import (\([^)]*\)|.*)")


@cache
def _imported_by(file: str) -> list[str]:
    imported = []
    for module, names in IMPORT.findall((paths.PACKAGE / file).read_text()):
        # A name is either a module of that package, or something in that module.
        candidates = [module] + [f"{module}.{name}" for name in re.findall(r"\w+", names)]
        for candidate in candidates:
            path = candidate.strip(".").replace(".", "/") + ".py"
            if (paths.PACKAGE / path).is_file():
                imported.append(path)
    return imported


def files_for(module: str) -> list[str]:
    """The file of a module in inside/, and all that it imports, relative to the package."""
    needed = [f"inside/{module}.py"]
    for file in needed:  # It grows as we go.
        for path in _imported_by(file):
            if path not in needed:
                needed.append(path)
    return sorted(needed)
