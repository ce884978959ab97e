"""compile_overlay ARCHITECTURE ARCH FILE...: compile our kernels into one library.

nvcc is the builder's own. The C++ compiler, the headers and the libraries are the target's.
"""

import os
import sys
from pathlib import Path

from sparkbuild.formats.layout import OVERLAY, SITE, capabilities, triplet
from sparkbuild.inside.jobs import compile_all, run
from sparkbuild.inside.peaks import CUTLASS_UNIT

# The Dockerfile mounts these.
TOOLKIT = Path("/native/cuda")
RUNTIME = "/target/toolchain" / SITE.relative_to("/usr/local")
CUBLAS = "/target/cublas" / SITE.relative_to("/usr/local")
TORCH = "/target/torch" / SITE.relative_to("/usr/local")
VLLM_SOURCES = Path("/vllm-csrc")


def kernel_flags(arch: str) -> list[str]:
    served = capabilities(arch)
    return [
        f"-gencode=arch={arch.replace('sm_', 'compute_')},code={arch}",
        "-std=c++20",
        "-O3",
        "-DNDEBUG",
        "--expt-relaxed-constexpr",
        "-diag-suppress=2908,20012",
        # Hidden, because vLLM's own library instantiates some of the same templates.
        "-Xcompiler=-fPIC,-fvisibility=hidden",
        "-DUSE_CUDA",
        "-DTORCH_TARGET_VERSION=0x020B000000000000ULL",
        f"-DSPARKBUILD_FIRST_CAPABILITY={served[0]}",
        f"-DSPARKBUILD_LAST_CAPABILITY={served[-1]}",
    ]


def compile_command(compiler: str, arch: str, source: str, output: str) -> list[str]:
    cutlass = Path(os.environ["VLLM_CUTLASS_SRC_DIR"])
    includes = [cutlass / "include", cutlass / "tools/util/include", VLLM_SOURCES]
    includes.append(VLLM_SOURCES / "libtorch_stable")  # Where the kernels are up to vLLM 0.30.
    system_includes = [TORCH / "torch/include", *_cuda(CUBLAS, "include")]
    command = [str(TOOLKIT / "bin/nvcc"), "-ccbin", compiler, "-c", source, "-o", output]
    command += kernel_flags(arch)
    command += ["-include", str(Path(__file__).with_name("stamp.h"))]
    command += [f"-I{folder}" for folder in includes]
    command += [f"-isystem={folder}" for folder in system_includes]
    return command


def link_command(compiler: str, objects: list[str]) -> list[str]:
    [runtime] = _cuda(RUNTIME, "lib")
    command = [compiler, "-shared", "-s", "-o", f"/{OVERLAY.name}", *objects, "-Wl,-z,defs"]
    command += [f"-L{TORCH}/torch/lib", "-ltorch_cpu", "-ltorch_cuda"]
    command += [f"-L{runtime}", "-lcudart"]
    command.append(f"-Wl,-rpath,$ORIGIN/../torch/lib:$ORIGIN/../{runtime.relative_to(RUNTIME)}")
    return command


def _cuda(site: Path, folder: str) -> list[Path]:
    return list(site.glob(f"nvidia/cu[0-9]*/{folder}"))


def main(architecture: str, arch: str, *files: str) -> None:
    sources = [Path(name) for name in files if name.endswith(".cu")]
    compiler = f"{triplet(architecture)}-g++"
    objects: list[str] = []
    commands = []
    for number, source in enumerate(sources):
        objects.append(f"/tmp/{number}.o")
        commands.append((compile_command(compiler, arch, str(source), objects[-1]), CUTLASS_UNIT))
    compile_all(commands)
    run(link_command(compiler, objects))


if __name__ == "__main__":
    main(*sys.argv[1:])
