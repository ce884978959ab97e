"""inventory FOLDER...: print the image's Debian packages, and the Python ones in these folders."""

import json
import subprocess
import sys
from importlib import metadata

FIELDS = "${db:Status-Status} ${Package} ${Version} ${Architecture} ${source:Package}\n"


def main(*folders: str) -> None:
    listed = subprocess.check_output(["dpkg-query", "--show", f"--showformat={FIELDS}"], text=True)
    debian = [row[1:] for row in map(str.split, listed.splitlines()) if row[0] == "installed"]
    found = (each.metadata.json for each in metadata.distributions(path=list(folders)))
    python = [
        [each["name"], each["version"], each.get("license_expression") or each.get("license", "")]
        for each in found
        if "name" in each and "version" in each
    ]
    print(json.dumps({"debian": debian, "python": python}))


if __name__ == "__main__":
    main(*sys.argv[1:])
