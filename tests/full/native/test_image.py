"""An sm_120f image for this machine's platform, where compiling and breaking things is quick."""

import re
import shutil
from collections import Counter
from pathlib import Path

import pytest
from support import (
    LOCK,
    NATIVE,
    ROOT,
    SITE,
    build,
    cli_json,
    in_image,
    inspect,
    write,
    write_mod,
    write_recipe,
)

from sparkbuild.formats import fatbin, layout
from sparkbuild.recipe.lockfile import read_lock

pytestmark = pytest.mark.full

OVERLAY = f"{SITE}/vllm/_sparkbuild_C.so"
GATE = f"{SITE}/vllm/sparkbuild_gate.py"
KERNEL_WITHOUT_MMA = (
    "echo '__global__ void device_kernel() {}' > k.cu; nvcc -shared -Xcompiler=-fPIC k.cu"
)


def damaged(folder, script, check, expect=6):
    recipe = write_recipe(folder, arch="sm_120f", mods=[write_mod(folder, "damage", script)])
    build(recipe)
    report = cli_json("verify", "-r", recipe, "--platform", NATIVE, "--only", check, expect=expect)
    return report["checks"][-1]


def test_sm_120f_serves_both_capabilities(built):
    facts = {check["name"]: check["facts"] for check in built["verification"]["checks"]}
    assert facts["kernels"]["targets"] == ["sm_120f"]
    assert facts["gate"]["after a passed self-test"] == {
        "110": False,
        "120": True,
        "121": True,
        "130": False,
    }


def test_the_shipped_mod_turns_usage_reporting_off(built):
    script = (
        "python -c 'from vllm.usage import usage_lib; print(usage_lib.is_usage_stats_enabled())'"
    )
    assert in_image(built["image"], script).endswith("False")
    assert in_image(built["image"], script, "--env=VLLM_NO_USAGE_STATS=0").endswith("True")


@pytest.mark.parametrize(
    ("check", "script", "said"),
    [
        ("kernels", f"rm {OVERLAY}", "is missing"),
        (
            "kernels",
            f"{KERNEL_WITHOUT_MMA} -arch=sm_120 -o {OVERLAY}",
            "for sm_120, not sm_120f; 1 of its GEMM kernels have no tensor-core",
        ),
        (
            "kernels",
            f"sed -i s/sm120-k64@/sm120-k32@/ {OVERLAY}",
            "not compiled against CUTLASS 4.9.0",
        ),
        (
            "components",
            f"{KERNEL_WITHOUT_MMA} -arch=sm_121a -o {SITE}/vllm/_moe_C_stable_libtorch.abi3.so",
            "_moe_C*.so has no machine code",
        ),
        (
            "runtime",
            "rm /usr/local/bin/ninja /usr/include/python3*/Python.h",
            "ninja is not on PATH; Python.h",
        ),
        ("runtime", "rm /usr/lib/*/libibverbs.so.1*", "libibverbs.so.1"),
        ("runtime", "mkdir /home/sparkbuild/.cache", "cannot write /home/sparkbuild/.cache"),
        ("runtime", "touch /usr/local/cuda/lib64/libcuda.so.1", "ships a driver"),
        ("torch", f"echo 'cuda = None' >> {SITE}/torch/version.py", "built without CUDA"),
        (
            "ops",
            f"echo 'void gone(); void f() {{ gone(); }}' | gcc -shared -fPIC -xc - -o {OVERLAY}",
            "undefined symbol: gone",
        ),
        ("ops", f"{KERNEL_WITHOUT_MMA} -o {OVERLAY}", "grouped_fp8_mm has no CUDA kernel"),
        (
            "ops",
            f"sed -i s/cutlass_fp4_group_mm/cutlass_fp4_other_mm/g {SITE}/vllm/_C_stable*.so",
            "cutlass_fp4_group_mm has no CUDA kernel",
        ),
        ("ops", "rm /usr/local/bin/ninja", "switch FlashInfer's kernels off"),
        (
            "gate",
            f"sed -i 's/.get(.passed.) is True/ is not None/' {GATE}",
            "open for 120 with no self-test",
        ),
        (
            "gate",
            f"sed -i 's/not 120 <=/not 110 <=/; s/not torch.*runs_on(capability)/False/' {GATE}",
            "open for 110",
        ),
        (
            "gate",
            f"sed -i 's/if sparkbuild_gate.is_open_here()/if False/' {SITE}/vllm/_custom_ops.py",
            "calls _C::cutlass_moe_mm after a passed",
        ),
        ("gate", f"sed -i '/environ.pop(K64/d' {GATE}", "K=64 tiles are offered with no self-test"),
        (
            "gate",
            f"sed -i 's/may_serve(TILES,/may_serve(FP8,/' {GATE}",
            "only the FP8 kernel passed",
        ),
        (
            "trimmed",
            "echo > a.c; gcc -shared a.c -Wl,-soname,libcusolverMg.so.12 -o gone.so; "
            f"gcc -shared a.c -Wl,--no-as-needed gone.so -o {SITE}/torch/lib/needy.so",
            "needy.so needs libcusolverMg.so.12, which was removed",
        ),
        ("trimmed", f"echo > {SITE}/triton/_C/libtriton.so", "libtriton.so: file too short"),
        ("flashinfer", "rm /usr/local/cuda/nvvm/bin/cicc", "cicc"),
        ("flashinfer", "rm /usr/local/cuda/lib/stubs/libcuda.so", "cannot find -lcuda"),
        (
            "cute-dsl",
            f"sed -i '/Arch.sm_120a,/d' {SITE}/nvidia_cutlass_dsl/*/cutlass/cute/nvgpu/warp/mma.py",
            "expects arch",
        ),
    ],
)
def test_each_check_fails_on_a_broken_image(built, tmp_path, check, script, said):
    assert said in damaged(tmp_path, script, check)["summary"]


def test_newer_ptx_raises_the_driver_floor(built, tmp_path):
    script = f"""
        pip install --quiet --no-deps --target /tmp/newer vllm==0.36.0
        cp /tmp/newer/vllm/vllm_flash_attn/_vllm_fa2_C.abi3.so {SITE}/vllm/vllm_flash_attn/
        rm -r /tmp/newer
        """
    found = damaged(tmp_path, script, "components", expect=0)
    assert "needs driver 595 or newer, for PTX 9.2 in vllm/vllm_flash_attn" in found["summary"]


def test_our_reading_of_fat_binaries_agrees_with_cuobjdump(built, tmp_path):
    library = layout.SITE / "vllm/_C_stable_libtorch.abi3.so"
    script = f"cp {library} /out/copy.so && cuobjdump --all-fatbin {library}"
    listing = in_image(built["image"], script, f"--volume={tmp_path}:/out")
    theirs = re.findall(
        r"Fatbin (elf|ptx) code:\s+=+\s+arch = (\S+)\s+code version = \[(\d+),(\d+)", listing
    )
    assert len(theirs) > 400
    assert Counter(code for unit in fatbin.units(tmp_path / "copy.so") for code in unit) == Counter(
        fatbin.Code(arch, (int(major), int(minor)) if kind == "ptx" else None)
        for kind, arch, major, minor in theirs
    )


def test_flashinfer_compiles_one_of_its_own_modules(built):
    # The build stops at linking without a driver, so lend it an empty one.
    script = """
        gcc -shared -xc /dev/null -o /tmp/libcuda.so
        LIBRARY_PATH=/tmp FLASHINFER_CUDA_ARCH_LIST=12.1 python -c '
from flashinfer.jit.quantization import gen_quantization_module
print(callable(gen_quantization_module().build_and_load().packbits))'
        """
    assert in_image(built["image"], script, "--user=4321").endswith("True")


@pytest.mark.sweep
def test_a_changed_kernel_recompiles_only_the_overlay(built, tmp_path):
    shutil.copytree(ROOT / "patches/vllm", tmp_path / "vllm")
    source = tmp_path / "vllm/sm12x-grouped-fp8/grouped_fp8.cu"
    source.write_text(source.read_text().replace("needs a row", "wants a row"))
    patches = ["cutlass/sm120-k64", "cutlass/sm120-ptr-array-fp8", "vllm/sm12x-grouped-fp8.patch"]
    changed = build(write_recipe(tmp_path, arch="sm_120f", patches=patches))
    assert in_image(changed["image"], f"grep -c 'wants a row' {OVERLAY}") == "1"
    old, new = (inspect(image["id"])["RootFS"]["Layers"] for image in (built, changed))
    big = 3 + len(layout.LAYERS)  # The base, Python and the system, then the wheels.
    assert new[:big] == old[:big]
    assert changed["size"] - built["size"] < 1e6
    assert "Installed" not in Path(changed["log"]).read_text()


def test_locking_asks_the_real_vllm_for_its_interface(built, tmp_path):
    forgetful = (
        LOCK.text()
        .replace(LOCK.wheel("vllm", "arm64").sha256, "0" * 64)
        # As from another release, because a lock keeps its file for the same one.
        .replace('"0.34.0", "file": "vllm-0.34.0-cp', '"0.33.0", "file": "vllm-0.33.0-cp')
        .replace("enforce-eager", "gone")
    )
    write(
        tmp_path / "mine.lock", forgetful.replace('"packages": {}', '"packages": {"six": "1.16.0"}')
    )
    assert cli_json("lock", "-r", write_recipe(tmp_path, packages={"six": "1.17.0"}))["written"]
    assert read_lock(tmp_path / "mine.lock").vllm == LOCK.vllm


def test_transformers_takes_rope_settings_as_a_list(built):
    """So fix-qwen3.5-autoround is not needed."""
    script = (
        "from transformers import Qwen3_5MoeTextConfig as Config;"
        "config = Config();"
        "config.ignore_keys_at_rope_validation = ['mrope_section'];"
        "config.convert_rope_params_to_dict(partial_rotary_factor=0.25); config.validate_rope();"
        "print(sorted(config.ignore_keys_at_rope_validation))"
    )
    assert "partial_rotary_factor" in in_image(built["image"], f'python -c "{script}"')
