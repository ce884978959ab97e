import pytest
from support import NATIVE, write_recipe


@pytest.fixture(scope="package")
def native_recipe(tmp_path_factory):
    return write_recipe(
        tmp_path_factory.mktemp("rtx"), arch="sm_120f", mods=["no-usage-stats"], modules=[]
    )


@pytest.fixture(scope="package")
def built(real_image, native_recipe):
    with real_image("-r", native_recipe, "--platform", NATIVE) as result:
        yield result
