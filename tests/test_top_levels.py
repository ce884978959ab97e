"""The lists of importable names that a build adds to wheels."""

import sys
from importlib import metadata

from support import write

from sparkbuild.inside import top_levels

WHEELS = {
    "package": ["package/__init__.py", "package.libs/libz.so.1", "../../../bin/tool"],
    "modules": ["one.py", "_two.abi3.so", "hook.pth", "with,comma/a.py", "données/a.py"],
    "namespace": ["package/part/lib/libpart.so"],
    "empty": [],
}


def install(site, name, files):
    folder = f"{name}-1.0.dist-info"
    files = [*files, f"{folder}/METADATA", f"{folder}/RECORD"]
    for file in files:
        write(site / file, "")
    write(site / folder / "METADATA", f"Name: {name}\nVersion: 1.0\n")
    write(site / folder / "RECORD", "\r\n".join(f'"{file}",,' for file in files))


def owners():
    return {name: sorted(wheels) for name, wheels in metadata.packages_distributions().items()}


def test_python_finds_the_same_owners_without_reading_the_wheels_files(tmp_path, monkeypatch):
    site = tmp_path / "lib/python/site"
    for name, files in WHEELS.items():
        install(site, name, files)
    with monkeypatch.context() as patch:
        owners()  # It imports more at its first use.
        patch.setattr(sys, "path", [str(site)])
        inferred = owners()
        top_levels.declare_all(site)
        for record in site.glob("*.dist-info/RECORD"):
            record.write_text("")
        assert owners() == inferred
    assert inferred["package"] == ["namespace", "package"]


def test_a_new_list_is_uninstalled_with_its_wheel_and_an_old_one_stays(tmp_path):
    install(tmp_path, "new", ["new.py"])
    install(tmp_path, "old", ["old.py"])
    own = write(tmp_path / "old-1.0.dist-info/top_level.txt", "its_own\n")
    top_levels.declare_all(tmp_path)
    files = metadata.Distribution.at(tmp_path / "new-1.0.dist-info").files
    assert [file.name for file in files] == ["new.py", "METADATA", "RECORD", "top_level.txt"]
    assert own.read_text() == "its_own\n"
