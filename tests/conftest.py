import os
import signal
import tempfile
from contextlib import closing
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from sparkbuild.__main__ import shorten_endless_timeouts

pytest.register_assert_rewrite("support")
shorten_endless_timeouts()  # For the tests that reach the hub without going through `main`.
# A shell's background job ignores Ctrl-C, and so would the processes that tests interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)

TESTS = Path(__file__).parent
ENGINE_FIXTURES = {"remove_new_images", "registry_image", "fresh_machine", "small_disk"}

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=150,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def private_cache_and_state(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))
        yield


@pytest.hookimpl(tryfirst=True)  # Before -m selects.
def pytest_collection_modifyitems(items):
    """A test is a unit test unless its marker, its folder or a fixture says that it needs more."""
    for item in items:
        in_a_subfolder = item.path.parent != TESTS
        uses_an_engine = not ENGINE_FIXTURES.isdisjoint(item.fixturenames)
        if not (in_a_subfolder or uses_an_engine or item.get_closest_marker("outside")):
            item.add_marker("unit")


@pytest.fixture(scope="session")
def warm_cli():
    from support import WarmCli

    with closing(WarmCli()) as warm:
        yield warm


@pytest.fixture(autouse=True)
def quick_start(request, warm_cli):
    """The tests on real images start sparkbuild as its users do."""
    with pytest.MonkeyPatch.context() as patch:
        if not request.path.is_relative_to(TESTS / "full"):
            patch.setattr("support.warm_cli", warm_cli)
        yield


@pytest.fixture(autouse=True)
def unit_test_setting(request):
    """With no engine, so that a test which needs one fails everywhere until it says so."""
    if request.node.get_closest_marker("unit"):
        request.getfixturevalue("no_engine")


@pytest.fixture
def no_engine(monkeypatch, tmp_path):
    monkeypatch.setenv("DOCKER_HOST", f"unix://{tmp_path}/absent.sock")


@pytest.fixture
def remove_new_images():
    from support import images_removed_afterwards

    with images_removed_afterwards():
        yield


@pytest.fixture(scope="session")
def registry_image():
    from rig.registry import registry_image

    with registry_image() as image:
        yield image


@pytest.fixture
def made_up_gpu(monkeypatch, tmp_path):
    from rig.gpu import made_up_gpu_programs

    made_up_gpu_programs(tmp_path / "bin")
    monkeypatch.setenv("PATH", f"{tmp_path}/bin:{os.environ['PATH']}")
    monkeypatch.setenv("HF_HOME", str(tmp_path / "huggingface"))


@pytest.fixture
def new_home(monkeypatch, tmp_path):
    """A user who has built, launched and downloaded nothing."""
    (tmp_path / "home").mkdir()
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.setenv("HF_ENDPOINT", "http://127.0.0.1:9")
    for name in (
        "XDG_CACHE_HOME",
        "XDG_STATE_HOME",
        "HF_HOME",
        "HF_HUB_CACHE",
        "HF_TOKEN",
        "VLLM_API_KEY",
    ):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture
def fresh_machine():
    from rig.registry import fresh_machine

    if os.geteuid():
        pytest.skip("a second engine needs root")
    return fresh_machine


@pytest.fixture
def small_disk():
    from rig import run

    if os.geteuid():
        pytest.skip("mounting needs root")
    with tempfile.TemporaryDirectory() as folder:  # A short path, for an engine's sockets.
        run("mount", "-t", "tmpfs", "-o", "size=2m", "small", folder)
        yield Path(folder)
        run("umount", "--lazy", folder)
