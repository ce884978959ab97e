"""Every verification check is both written and registered, and runs for the right images."""

import importlib
import inspect
import pkgutil

import pytest

from sparkbuild.formats.checks import GROUPS, OUR_KERNEL_PATCH, OUR_TILES_PATCH
from sparkbuild.image.contents import Contents
from sparkbuild.image.verification import checks_for
from sparkbuild.inside import verify
from sparkbuild.inside.verify.__main__ import function_of
from sparkbuild.inside.verify.image import Found

REGISTERED = [check for group in GROUPS for check in group]
PLAIN = Contents(architecture="arm64", strategy="overlay", patches=[], kernels=False, records={})


def written_checks():
    """Each public function in inside/verify/ that returns Found, as module:function."""
    for entry in pkgutil.iter_modules(verify.__path__):
        module = importlib.import_module(f"{verify.__name__}.{entry.name}")
        for name, function in inspect.getmembers(module, inspect.isfunction):
            is_own = function.__module__ == module.__name__ and not name.startswith("_")
            if is_own and function.__annotations__.get("return") == Found:
                yield f"{entry.name}:{name}"


def test_every_written_check_is_registered():
    unregistered = set(written_checks()) - {check.function for check in REGISTERED}
    assert not unregistered, "Add these to GROUPS in formats/checks.py."


def test_every_registered_check_is_written():
    unwritten = {check.function for check in REGISTERED} - set(written_checks())
    assert not unwritten, "Write these in inside/verify/, as functions that return Found."


def test_each_name_leads_to_a_function_of_its_own():
    functions = {check.name: function_of(check.name) for check in REGISTERED}
    assert "platform" not in functions  # The host's own check has that name.
    assert len(set(functions.values())) == len(REGISTERED)


@pytest.mark.parametrize(
    ("traits", "name"),
    [
        ({"forks": ["vllm"]}, "forks"),
        ({"kernels": True}, "kernels"),
        ({"strategy": "source"}, "source"),
        ({"patches": [OUR_KERNEL_PATCH]}, "gate"),
        ({"tuned": True}, "tiles"),
    ],
)
def test_a_check_runs_only_for_an_image_that_has_its_subject(traits, name):
    assert name not in checks_for(PLAIN)
    assert name in checks_for(PLAIN.model_copy(update=traits))


def test_another_patch_does_not_bring_the_gate_check():
    assert "gate" not in checks_for(PLAIN.model_copy(update={"patches": [OUR_TILES_PATCH]}))
