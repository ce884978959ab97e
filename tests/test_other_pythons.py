"""Code that runs on another machine's Python, or on the image's, is imported on that Python."""

import os
import shutil
import subprocess
import tomllib

import pytest
import uv
from support import ROOT, cli

NODE = ("src/sparkbuild/node",)
BOTH_SIDES = ("src/sparkbuild/formats", "src/sparkbuild/index_client.py")
IN_THE_IMAGE = (*NODE, *BOTH_SIDES, "src/sparkbuild/inside", "patches/vllm/sm12x-grouped-fp8")
ON_A_GPU_MACHINE = (
    *IN_THE_IMAGE[1:],
    "scripts/kernel_proof",
    "scripts/moe_proof",
    "scripts/tuning_proof.py",
)
SEARCH_PATH = ("src", "scripts", "patches/vllm/sm12x-grouped-fp8")
NOT_MODULES = {"bootstrap.py"}  # It runs the agent, so it is only compiled.

# Only the libraries of the image are made up. Our own modules and Python's are the real ones.
IMPORT_ALL = """
import importlib, importlib.machinery, sys
from unittest.mock import MagicMock

class Libraries:
    def find_spec(self, name, path, target=None):
        top = name.partition(".")[0]
        if top in sys.argv[1].split():
            return importlib.machinery.ModuleSpec(name, self, is_package=True)
    def create_module(self, spec):
        return MagicMock(__path__=[], __spec__=spec)
    def exec_module(self, module):
        pass

sys.meta_path.append(Libraries())
for name in sys.argv[2:]:
    importlib.import_module(name)
print(sys.version)
"""
LIBRARIES = (
    "cutlass filelock flashinfer httpx2 packaging pydantic pydantic_core pynvml torch triton "
    "unearth vllm"
)


def python_of(version, folder):
    """The machine's own, else conda-forge's, else the one that uv downloads."""
    find = [uv.find_uv_bin(), "python", "find", "--no-project", "--system", version]
    if not (found := subprocess.run(find, capture_output=True, text=True)).returncode:
        return found.stdout.strip()
    if shutil.which("micromamba"):
        create = ["create", "--yes", "--root-prefix", folder, "--prefix", folder / "python"]
        cli(*create, "--channel=conda-forge", f"python={version}", program="micromamba")
        return folder / "python/bin/python"
    cli("python", "install", "--no-bin", "--install-dir", folder, version, program=find[0])
    return next(folder.glob("cpython-*/bin/python3"))


def files_in(places):
    paths = [ROOT / place for place in places]
    return [file for path in paths for file in (path.rglob("*.py") if path.is_dir() else [path])]


def module_name(file):
    [top] = [ROOT / folder for folder in SEARCH_PATH if file.is_relative_to(ROOT / folder)]
    return ".".join(file.relative_to(top).with_suffix("").parts).removesuffix(".__init__")


@pytest.mark.parametrize(
    ("version", "places", "libraries"),
    [("3.11", NODE, ""), ("3.12", ON_A_GPU_MACHINE, LIBRARIES), ("3.13", IN_THE_IMAGE, LIBRARIES)],
    ids=["node", "gpu-machine", "image"],
)
@pytest.mark.outside
def test_it_imports_there(version, places, libraries, tmp_path):
    python, files = python_of(version, tmp_path), files_in(places)
    env = {
        "PYTHONPATH": os.pathsep.join(str(ROOT / folder) for folder in SEARCH_PATH),
        "PYTHONPYCACHEPREFIX": str(tmp_path / "bytecode"),
    }
    cli("-S", "-m", "py_compile", *files, program=python, env=env)
    modules = [module_name(file) for file in files if file.name not in NOT_MODULES]
    done = cli("-S", "-c", IMPORT_ALL, libraries, *modules, program=python, env=env)
    assert done.stdout.startswith(f"{version}.")


def test_the_scripts_and_the_package_want_the_same_python():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    version = (ROOT / ".python-version").read_text().strip()
    assert project["project"]["requires-python"] == f">={version}"
    assert project["tool"]["mypy"]["python_version"] == version
    assert f"--python {version} " in (ROOT / ".github/workflows/publish.yml").read_text()
