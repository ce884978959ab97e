"""Checks that the compilers which run at first start work in this image."""

import os
from importlib import import_module, metadata
from pathlib import Path
from typing import Any

from sparkbuild.inside.module_specs import choose_gpu
from sparkbuild.inside.verify import image
from sparkbuild.inside.verify.head_start import head_start
from sparkbuild.inside.verify.image import Found, require

JIT = "flashinfer.jit.core"


def _choose_dsl_arch() -> str:
    """Before the DSL is imported, which FlashInfer does too."""
    arch = f"sm_{image.capability()}a"  # What the DSL chooses on that GPU.
    os.environ["CUTE_DSL_ARCH"] = arch
    return arch


def _probe() -> Any:
    core = import_module(JIT)
    return core.gen_jit_spec("sparkbuild_probe", [Path(__file__).with_name("probe.cu")])


def flashinfer() -> Found:
    choose_gpu(image.capability())
    _choose_dsl_arch()
    # Most of FlashInfer is imported after its compiler, so nvcc can run meanwhile.
    with head_start(JIT, "gen_jit_spec", lambda: _probe().build_and_load()):
        from flashinfer.jit import cpp_ext

    found = str(cpp_ext.get_cuda_version())
    pinned = image.build()["cuda"]
    require(found == pinned, f"FlashInfer finds CUDA {found}, and the recipe pins {pinned}")
    module = _probe()
    runtime = module.build_and_load().runtime_version()
    require(runtime // 1000 == 13, f"its modules load CUDA runtime {runtime}")
    archs = image.runnable_archs(module.jit_library_path)
    require(archs, f"its module has no code for capability {image.capability()}")
    summary = f"compiled a module for {', '.join(archs)} with CUDA {found}, loaded and called it"
    return summary, {"archs": archs}


def cute_dsl() -> Found:
    arch = _choose_dsl_arch()
    import cutlass
    from cutlass.cute.nvgpu.warp import MmaMXF4NVF4Op

    # The constructor refuses an arch that it does not admit.
    MmaMXF4NVF4Op(cutlass.Float4E2M1FN, cutlass.Float32, cutlass.Float8E4M3FN)
    version = metadata.version("nvidia-cutlass-dsl")
    return f"{version} admits {arch} for the NVFP4 MMA", {"version": version, "arch": arch}
