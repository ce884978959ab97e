import pytest
from support import cli

from sparkbuild.node.runtime.supervise import ENDED, STARTED
from sparkbuild.serving import kept_logs
from sparkbuild.serving.server_log import ServerLog

PREFIX = "\x1b[0;36m(Worker_TP0 pid=91)\x1b[0;0m INFO 01-02 10:00:00 [x.py:1] "


def read(*lines):
    log = ServerLog()
    log.feed("".join(f"{line}\n" for line in lines))
    return log


@pytest.mark.parametrize(
    ("line", "kind", "name"),
    [
        (
            "Using TRITON Fp8 MoE backend out of potential backends: ['VLLM_CUTLASS', 'TRITON'].",
            "moe",
            "TRITON",
        ),
        (
            "Using 'FLASHINFER_CUTLASS' NvFp4 MoE backend out of ['MARLIN'].",
            "moe",
            "FLASHINFER_CUTLASS",
        ),
        ("Using FlashInfer CUTLASS Unquantized MoE backend.", "moe", "FlashInfer CUTLASS"),
        ("Using CPU_INT4 W4A8 Int8 MoE backend.", "moe", "CPU_INT4"),
        ("Using MarlinNvFp4LinearKernel for NVFP4 GEMM", "dense", "MarlinNvFp4LinearKernel"),
        (
            "Selected CutlassFP8ScaledMMLinearKernel for Fp8LinearMethod",
            "dense",
            "CutlassFP8ScaledMMLinearKernel",
        ),
        (
            "Using TRITON_ATTN attention backend out of potential backends: ['FLASHINFER'].",
            "attention",
            "TRITON_ATTN",
        ),
        ("Using AttentionBackendEnum.FLASHINFER backend.", "attention", "FLASHINFER"),
        ("spark:1:1 [0] NCCL INFO Using network IB", "transport", "IB"),
    ],
)
def test_the_chosen_backend_and_not_a_candidate(line, kind, name):
    assert read(PREFIX + line).backends == {kind: [name]}


def test_phases_follow_progress_bars_too():
    log = read(
        "Loading safetensors checkpoint shards: 5%\rLoading safetensors checkpoint shards: 9%"
    )
    assert log.phase == "loading" and log.last_line.endswith("9%") and not log.backends
    log.feed("Capturing CUDA graphs (PIECEWISE): 3%\r")
    assert log.phase == "capturing graphs"


@pytest.mark.parametrize(
    ("error", "remedy"),
    [
        (
            "triton.runtime.errors.OutOfResources: out of resource: Required: 147456, Hardware "
            "limit: 101376.",
            "tile",
        ),
        (
            "ValueError: Free memory on startup is less than desired GPU memory utilization",
            "--gpu-mem",
        ),
        ("FAILED: [code=137] moe_gemm.cuda.o", "MAX_JOBS=1"),
        (
            "OSError: You are trying to access a gated repo. Cannot access gated repo for url",
            "licence",
        ),
        ("vllm serve: error: argument --x: invalid choice", "flag"),
        ("AssertionError", ""),
        ("KeyError: 'w13'", ""),
    ],
)
def test_the_first_real_error_gets_its_remedy(error, remedy):
    log = read(
        "WARNING [a.py:1] ImportError: an optional thing is missing",
        "ERROR Skipping tactic 4: Failed to initialize cutlass TMA WS grouped gemm. RuntimeError: "
        "x",
        '    raise ValueError(f"is less than desired GPU memory utilization")',
        f"(EngineCore pid=7) ERROR 01-02 [core.py:9] {error}",
        "(APIServer pid=1) RuntimeError: Engine core initialization failed. See root cause above.",
        f"{ENDED}it exited with status 1",
    )
    cause, fix = log.cause()
    assert cause.endswith(error) and remedy in fix and bool(fix) == bool(remedy)


def test_errors_that_the_server_outlived_are_not_its_cause_of_death():
    log = read(
        "ValueError: a bad request",
        '"POST /v1/completions HTTP/1.1" 200 OK',
        f"{ENDED}signal 9 killed it",
    )
    assert log.cause()[0].startswith("signal 9")
    log.feed(f"{STARTED}\n")
    assert not log.ended


def test_warnings_are_given_once():
    log = read(*["WARNING Unknown vLLM environment variable detected: VLLM_X"] * 2)
    assert log.warnings == [
        "Unknown vLLM environment variable detected: VLLM_X; it is being ignored."
    ]


def test_a_kept_log_is_read_across_its_two_files(new_home, no_engine, monkeypatch):
    monkeypatch.setattr(kept_logs, "MOST_BYTES", 10)
    keep = kept_logs.writer(kept_logs.folder_for("mine", "1"), 0, "node")
    for number in range(4):
        keep(f"line {number}\n")
    assert cli("logs", "mine").stdout == "line 0\nline 1\nline 2\nline 3\n"
    assert cli("logs", "mine", "--tail=3").stdout == "line 1\nline 2\nline 3\n"
