"""The disk that a build asks for, and where it looks."""

import shutil
from dataclasses import replace
from types import SimpleNamespace

import pytest
from support import NATIVE, build, prunes, small_recipe

from sparkbuild.engine import connect
from sparkbuild.errors import PrerequisiteError
from sparkbuild.formats.memory_sizes import GIB
from sparkbuild.image import cleanup, disk
from sparkbuild.image.plan import make_plan
from sparkbuild.node import image_store
from sparkbuild.recipe.loader import load_recipe

CLASSIC = {"DriverStatus": [["Backing Filesystem", "extfs"]], "DockerRootDir": "/big/docker"}
CONTAINERD = CLASSIC | {"DriverStatus": [["driver-type", "io.containerd.snapshotter.v1"]]}


def check_with(free, plan, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=free))
    with connect() as engine:
        if engine.local_folder is None:
            pytest.skip("the engine's disk is on another machine")
        disk.check_disk(plan, engine)


@pytest.mark.outside
def test_ten_free_gibibytes_stop_a_cold_build(monkeypatch, new_home):
    plan = make_plan(load_recipe("qwen35-122b"))
    with pytest.raises(PrerequisiteError, match=r"needs [13]\d\.\d\d GB .* 10\.74 GB is free"):
        check_with(10 * GIB, plan, monkeypatch)


@prunes
def test_a_change_needs_little_until_the_engine_drops_its_cache(
    tmp_path, monkeypatch, remove_new_images
):
    recipe = small_recipe(tmp_path, wheels=("nvidia-nvtx", "nvidia-cuda-runtime", "idna"), mods=[])
    build(recipe)
    plan = make_plan(load_recipe(str(recipe)), NATIVE)
    check_with(1.5 * GIB, plan, monkeypatch)
    # As the engine would, every image's layers of wheels. The slow steps before them stay.
    with connect() as engine:
        records = [replace(record, in_an_image=False) for record in engine.build_cache()]
        for record in cleanup.stale_records(records, everything=False):
            engine.remove_cache_record(record)
    with pytest.raises(PrerequisiteError, match=r"the build needs 2\.\d\d GB"):
        check_with(1.5 * GIB, plan, monkeypatch)


@pytest.mark.parametrize(
    ("info", "address", "settings", "folder"),
    [
        (CLASSIC, "/run/containerd/containerd.sock", None, "/big/docker"),
        (CONTAINERD, "/run/containerd/containerd.sock", None, "/var/lib/containerd"),
        (CONTAINERD, "/run/containerd/containerd.sock", "#root = '/a'", "/var/lib/containerd"),
        (CONTAINERD, "/run/containerd/containerd.sock", "root = '/raid/c'", "/raid/c"),
        (CONTAINERD, "/run/docker/containerd/containerd.sock", "root = '/raid/c'", "/big/docker"),
    ],
)
def test_the_layers_are_where_the_store_keeps_them(
    info, address, settings, folder, tmp_path, monkeypatch
):
    monkeypatch.setattr(image_store, "SYSTEM_SETTINGS", tmp_path / "config.toml")
    if settings:
        image_store.SYSTEM_SETTINGS.write_text(settings)
    assert str(image_store.folder(info | {"Containerd": {"Address": address}})) == folder


@pytest.mark.parametrize(("promised", "in_turns"), [(0, False), (10 * GIB, True)])
def test_a_build_goes_in_turns_to_leave_room_for_a_download(
    promised, in_turns, monkeypatch, new_home
):
    plan = make_plan(load_recipe("qwen35-122b"))
    engine = SimpleNamespace(id="new", local_folder="/", uses_containerd_store=False)
    free = disk.cold_build_bytes(plan, containerd_store=False) + 5 * GIB
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=free))
    assert disk.check_disk(plan, engine, promised=promised) == in_turns
    assert disk.bytes_to_build(plan, engine, promised) + promised <= free
