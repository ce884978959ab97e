"""inventory FOLDER...: print the image's Debian packages, and the Python ones in these folders."""

import json
import re
import subprocess
import sys
import textwrap
from importlib import metadata

FIELDS = "${db:Status-Status} ${Package} ${Version} ${Architecture} ${source:Package}\n"
USED_FIELD = re.compile(r"(?im)^(name|version|license|license-expression):[ \t]*(.*(?:\n[ \t].*)*)")
# Other projects' libraries in a wheel, where auditwheel puts them and where soundfile has its own.
BUNDLED = re.compile(r"(?m)^(?:[^/,]+\.libs|_soundfile_data)/(lib[A-Za-z0-9]+)[^/,]*\.so")


def fields_of(distribution: metadata.Distribution) -> dict[str, str]:
    """Only those that we use. This often runs under emulation, where parsing all takes seconds."""
    text = distribution.read_text("METADATA") or distribution.read_text("PKG-INFO")
    if text is None:  # An old kind of package, which is a single file.
        parsed = distribution.metadata
        return {name.lower(): parsed[name] for name in parsed}
    headers = text.partition("\n\n")[0]
    fields: dict[str, str] = {}
    for name, value in USED_FIELD.findall(headers):
        # As importlib.metadata unfolds a value of several lines.
        unfolded = textwrap.dedent(" " * 8 + value) if "\n" in value else value
        fields.setdefault(name.lower(), unfolded)
    return fields


def _bundled(record: str) -> list[str]:
    has_any = ".libs/" in record or "_soundfile_data/" in record
    return BUNDLED.findall(record) if has_any else []


def main(*folders: str) -> None:
    listed = subprocess.check_output(["dpkg-query", "--show", f"--showformat={FIELDS}"], text=True)
    debian = []
    for line in listed.splitlines():
        status, *package = line.split()
        if status == "installed":
            debian.append(package)
    python = []
    bundled = []
    for distribution in metadata.distributions(path=list(folders)):
        fields = fields_of(distribution)
        if "name" in fields and "version" in fields:
            licence = fields.get("license-expression") or fields.get("license", "")
            python.append([fields["name"], fields["version"], licence])
            if libraries := _bundled(distribution.read_text("RECORD") or ""):
                bundled.append([fields["name"], *sorted(set(libraries))])
    print(json.dumps({"debian": debian, "python": python, "bundled": bundled}))


if __name__ == "__main__":
    main(*sys.argv[1:])
