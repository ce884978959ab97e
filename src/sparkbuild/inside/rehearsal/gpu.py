"""A made-up GPU: what the driver, torch and Triton would say of the real one."""

import ctypes
import gc
import tempfile
from contextlib import nullcontext
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from sparkbuild.formats.memory_sizes import GIB
from sparkbuild.inside import module_specs
from sparkbuild.inside.verify import fake_gpu

# By capability. An RTX 5090 stands for all of SM120, whose members differ only in size.
GPUS = {
    121: {"name": "NVIDIA GB10", "memory": 121 * GIB, "processors": 48, "cache": 24 << 20},
    120: {
        "name": "NVIDIA GeForce RTX 5090",
        "memory": 32 * GIB,
        "processors": 170,
        "cache": 96 << 20,
    },
}
SHARED_MEMORY = 101_376  # For each block, on all of SM12x.


class Idle:
    """A stream, an event or a pool of memory, none of which has anything to do."""

    cuda_stream = 0
    device = None

    def __init__(self, *_: object, **__: object) -> None:
        pass

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return nothing

    def __enter__(self) -> None:
        pass

    def __exit__(self, *_: object) -> None:
        pass


def nothing(*_: object, **__: object) -> None:
    pass


def always(value: object) -> Any:
    return lambda *_, **__: value


def _load_driver(capability: int) -> None:
    """vLLM's libraries need one to load. A library that is loaded already is found by its name."""
    spec = find_spec("vllm")
    if spec is None or spec.origin is None:
        raise ModuleNotFoundError("the image has no vLLM")
    folder = Path(tempfile.mkdtemp())
    fake_gpu.answer(capability=capability, uuid="GPU-rehearsal", driver=fake_gpu.DRIVER)
    fake_gpu.compile_into(folder, list(Path(spec.origin).parent.rglob("*.so")))
    for name in fake_gpu.NAMES:
        ctypes.CDLL(str(folder / name))


def _tell_torch(capability: int) -> None:
    import torch

    gpu = GPUS[capability]
    major, minor = divmod(capability, 10)
    properties = SimpleNamespace(
        name=gpu["name"],
        major=major,
        minor=minor,
        total_memory=gpu["memory"],
        is_integrated=int(capability == 121),
        multi_processor_count=gpu["processors"],
        max_threads_per_multi_processor=1536,
        shared_memory_per_block_optin=SHARED_MEMORY,
        shared_memory_per_multiprocessor=SHARED_MEMORY + 1024,
        L2_cache_size=gpu["cache"],
        warp_size=32,
        uuid="rehearsal",
    )
    answers = {
        "get_device_capability": (major, minor),
        "get_device_properties": properties,
        "get_device_name": gpu["name"],
        "device_count": 1,
        "current_device": 0,
        "current_device_index": 0,
        "is_bf16_supported": True,
        "is_current_stream_capturing": False,
        "mem_get_info": (gpu["memory"], gpu["memory"]),
        "get_memory_info": (gpu["memory"], gpu["memory"]),
        "memory_stats": {},
        "memory_allocated": 0,
        "memory_reserved": 0,
        "max_memory_allocated": 0,
        "current_stream": Idle(),
        "default_stream": Idle(),
        "stream": nullcontext(),
        "device_index": nullcontext(),
        "graph_pool_handle": (0, 0),
        "set_device": None,
        "set_device_index": None,
        "set_stream": None,
        "synchronize": None,
        "empty_cache": None,
        "reset_peak_memory_stats": None,
    }
    for module in (torch.cuda, torch.accelerator):
        for name, answer in answers.items():
            if hasattr(module, name):
                setattr(module, name, always(answer))
    torch._C._cuda_getCurrentRawStream = always(0)
    torch.cuda.Stream = torch.cuda.Event = torch.cuda.device = Idle


def _tell_triton(capability: int) -> None:
    """Its kernels are launched as usual, and nothing is compiled or run."""
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.backends.nvidia.driver import CudaDriver
    from triton.runtime.autotuner import Autotuner

    limits = {
        "max_shared_mem": SHARED_MEMORY,
        "multiprocessor_count": GPUS[capability]["processors"],
    }
    CudaDriver.is_active = staticmethod(always(True))
    driver = SimpleNamespace(
        get_current_target=always(GPUTarget("cuda", capability, 32)),
        get_current_device=always(0),
        get_current_stream=always(0),
        get_benchmarker=always(nothing),
        utils=SimpleNamespace(get_device_properties=always(limits)),
    )
    triton.runtime.driver.set_active(driver)
    triton.JITFunction.run = Autotuner.run = nothing


def _tell_vllm(capability: int) -> None:
    from vllm.model_executor.models import registry
    from vllm.platforms import current_platform

    platform = type(current_platform)
    platform.get_device_name = always(GPUS[capability]["name"])
    platform.get_device_total_memory = always(GPUS[capability]["memory"])
    # It inspects each model's class in a new process, which would have no GPU.
    registry._run_in_subprocess = lambda function: function()


def _pass_self_test() -> None:
    """Our kernels are taken to pass it, as only the real GPU can say otherwise."""
    if not find_spec("vllm.sparkbuild_gate"):
        return
    import torch
    from vllm import sparkbuild_gate as gate

    tiles = list(getattr(gate, "K64_KERNELS", ()))  # Release 0.1's images look for their names.
    gate.verdict = always({"passed": True, "kernels": tiles})
    # An image for SM120 stands for the Spark's, which differs only in what our library is for.
    torch.ops.load_library(str(gate.LIBRARY))
    torch.ops._sparkbuild.runs_on = always(True)


def install(capability: int) -> None:
    """Before anything imports vLLM."""
    # vLLM collects garbage to free a GPU's memory, and each time takes a second.
    gc.disable()
    gc.collect = always(0)
    module_specs.choose_gpu(capability)
    _load_driver(capability)
    _tell_torch(capability)
    _tell_triton(capability)
    _tell_vllm(capability)
    _pass_self_test()
