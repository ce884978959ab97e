import shutil
import subprocess

import pytest
from packaging.version import Version
from support import LOCK, ROOT, cli, cli_json, diff, write, write_patch, write_recipe

from sparkbuild import downloads
from sparkbuild.errors import HostError
from sparkbuild.formats import patching
from sparkbuild.formats.patchfile import PatchFormatError, read_patch
from sparkbuild.network import read_network

ORIGINAL = "def f():\n    a = 1\n    b = 2\n    return a + b\n"
PATCHED = ORIGINAL.replace("b = 2", "b = 3")
CHANGE = diff("vllm/f.py", ORIGINAL, PATCHED)
NEW_FILE = "--- /dev/null\n+++ b/{}\n@@ -0,0 +1 @@\n+new\n"


def apply(tmp_path, source, body=CHANGE, *fields):
    file = write(tmp_path / "tree/vllm/f.py", source)
    patch = read_patch(write_patch(tmp_path / "p.patch", body, "vllm >=0.1", *fields))
    return patching.apply(patch, tmp_path / "tree"), file.read_text()


@pytest.mark.parametrize(
    ("source", "verdict", "result"),
    [
        (ORIGINAL, "applies", PATCHED),
        (PATCHED, "already upstream", PATCHED),
        ("def f():\n    return 4\n", "conflicts", None),
        (ORIGINAL.replace("a = 1", "a = 5"), "conflicts", None),
        (ORIGINAL.replace("    ", "  "), "conflicts", None),
    ],
    ids=["original", "patched", "rewritten", "other context", "other whitespace"],
)
def test_three_verdicts_and_no_fuzz(tmp_path, source, verdict, result):
    found, text = apply(tmp_path, source)
    assert (found.verdict, text) == (verdict, result or source)
    assert ("hunk at line 1 of vllm/f.py" in found.detail) == (verdict == "conflicts")


def test_a_probe_recognises_a_fix_made_another_way(tmp_path):
    found, _ = apply(
        tmp_path, "def f():\n    return 4\n", CHANGE, "Upstream-Probe: vllm/f.py: return 4"
    )
    assert found.verdict == "already upstream"


def test_a_tree_inside_another_repository_is_really_patched(tmp_path):
    subprocess.run(["git", "init", "--quiet", tmp_path], check=True)
    assert apply(tmp_path, ORIGINAL, f"diff --git a/vllm/f.py b/vllm/f.py\n{CHANGE}")[1] == PATCHED


def test_excluded_paths_cannot_conflict(tmp_path):
    body = CHANGE + diff("tests/gone.py", "a\n", "b\n")
    assert apply(tmp_path, ORIGINAL, body)[0].verdict == "conflicts"
    assert apply(tmp_path, ORIGINAL, body, "Excludes: tests/*")[1] == PATCHED


def test_a_patch_saved_on_windows_is_the_same_patch(tmp_path):
    clean = write_patch(tmp_path / "p.patch", CHANGE)
    before = read_patch(clean)
    clean.write_bytes(clean.read_text().replace("\n", "\r\n").encode("utf-8-sig"))
    assert read_patch(clean) == before


@pytest.mark.parametrize(
    ("text", "said"),
    [
        (CHANGE, "lacks Subject, Applies-To, Upstream-Status"),
        ("Subject: a\nApplies-to: vllm >=1\n\n" + CHANGE, "did you mean Applies-To"),
        ("Subject: a\nApplies-To: torch >=1\nUpstream-Status: a\n\n" + CHANGE, "one of vllm"),
        ("Subject: a\nApplies-To: vllm >=1\nUpstream-Status: a\n", "no diff"),
        ("Subject: a\nApplies-To: vllm >=1\nUpstream-Status: a\nAdds: a -> ../b\n", "outside"),
    ],
)
def test_header_mistakes(tmp_path, text, said):
    with pytest.raises(PatchFormatError, match=said):
        read_patch(write(tmp_path / "p.patch", text))


def verdicts(recipe, **options):
    found = cli_json("patches", "-r", recipe, **options)["patches"]
    return [(each["patch"], each["version"], each["verdict"]) for each in found]


@pytest.mark.outside
def test_our_patches_on_the_real_sources(no_engine):
    assert verdicts("qwen35-122b") == [
        ("cutlass/sm120-k64", "4.9.0", "applies"),
        ("cutlass/sm120-k64", "4.5.0", "applies"),
        ("cutlass/sm120-ptr-array-fp8", "4.9.0", "already upstream"),
        ("vllm/sm12x-grouped-fp8", "0.34.0", "applies"),
        ("flashinfer/sm120-k64-tiles", "0.7.3", "applies"),
        ("flashinfer/moe-parts", "0.7.3", "applies"),
    ]


@pytest.mark.outside
def test_a_cutlass_without_the_fp8_collective_gets_ours(tmp_path):
    older = LOCK.wheel("flashinfer-python", "arm64").model_dump(exclude={"size"})
    sources = LOCK.sources.model_copy(
        update={"cutlass": LOCK.sources.cutlass.model_copy(update=older)}
    )
    pins = LOCK.pins.model_copy(update={"cutlass": "4.5.0"})
    write(tmp_path / "mine.lock", LOCK.model_copy(update={"pins": pins, "sources": sources}).text())
    found = verdicts(write_recipe(tmp_path, cutlass="4.5.0"))
    assert ("cutlass/sm120-ptr-array-fp8", "4.5.0", "applies") in found


@pytest.mark.parametrize(
    ("body", "applies_to", "said"),
    [
        (diff("vllm/envs.py", "a\nb\n", "a\nc\n"), "vllm >=0.1", "hunk at line 1 of vllm/envs.py"),
        (CHANGE, "vllm >=0.1", "vllm/f.py: No such file"),
        (NEW_FILE.format("vllm/new.py"), "vllm <0.30", "it is for vllm <0.30"),
        (NEW_FILE.format("csrc/new.cu"), "vllm >=0.1", "csrc/new.cu is not in the vllm wheel"),
    ],
)
@pytest.mark.outside
def test_a_conflict_names_the_patch_and_the_cause(tmp_path, body, applies_to, said):
    write_patch(tmp_path / "fix.patch", body, applies_to)
    error = cli("patches", "-r", write_recipe(tmp_path, patches=["fix.patch"]), expect=4).stderr
    assert "vllm/fix conflicts with vllm 0.34.0" in error
    assert said in error


@pytest.mark.outside
def test_a_later_patch_sees_an_earlier_ones_work(tmp_path):
    write_patch(tmp_path / "one.patch", NEW_FILE.format("vllm/new.py"))
    write_patch(
        tmp_path / "two.patch",
        diff("vllm/new.py", "new\n", "newer\n"),
        "vllm >=0.1",
        "Requires: vllm/one",
    )
    write_recipe(tmp_path, "bare", patches=[])
    found = verdicts(write_recipe(tmp_path, extends="bare", patches=["one.patch", "two.patch"]))
    assert [verdict for *_, verdict in found] == ["applies", "applies"]


@pytest.mark.outside
def test_a_copy_of_our_patch_brings_its_companions(tmp_path):
    for folder in ("patches", "cutlass-patched"):
        shutil.copytree(ROOT / folder, tmp_path / folder)
    recipe = write_recipe(tmp_path, patches=["patches/cutlass/sm120-k64.patch"])
    assert {verdict for *_, verdict in verdicts(recipe)} == {"applies"}
    header = "user/cutlass/sm120-k64/cutlass-patched/cutlass/gemm/collective/sm120_kblock_step.hpp"
    assert header in cli_json("render", "-r", recipe)["context"]


@pytest.mark.outside
def test_a_download_with_the_wrong_hash_is_not_kept():
    locked = LOCK.wheel("six", "arm64").model_dump() | {"sha256": "0" * 64}
    with pytest.raises(HostError, match="hash mismatch"):
        downloads.cached(locked, read_network())
    assert not list(downloads.folder().glob("*0000*"))


@pytest.mark.outside
def test_patches_are_tried_on_other_releases_and_a_higher_driver_floor_is_named(
    no_engine, tmp_path
):
    others = ("--vllm", "0.36.0", "--flashinfer", "0.7.8.post1", "--cutlass", "4.5.0")
    tried = cli_json("patches", *others, "--summary", tmp_path / "summary")
    assert {(row["tree"], row["version"]) for row in tried["patches"]} == {
        ("vllm", "0.36.0"),
        ("flashinfer", "0.7.8.post1"),
        ("flashinfer-cutlass", "4.9.0"),
        ("cutlass", "4.5.0"),
    }
    assert tried["driver"] == {"raised": True, "oldest_driver": 595, "cuda": "13.2"}
    assert "raises the driver floor" in (tmp_path / "summary").read_text()
    assert "does not raise" in cli("patches", "--vllm", "0.34.0").stdout
    assert "with flashinfer 0.6.9" in cli("patches", "--flashinfer", "0.6.9", expect=4).stderr
    assert "not a version" in cli("patches", "--vllm", "main", expect=2).stderr


@pytest.mark.outside
def test_latest_is_a_stable_release_no_older_than_those_we_know():
    found = Version(
        downloads.identify("flashinfer-python", "latest", ".whl", read_network())["version"]
    )
    assert found >= Version("0.7.8.post1") and not found.is_prerelease
