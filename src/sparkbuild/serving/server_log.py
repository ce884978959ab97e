"""Reading a server's log: its phase, the backends that it chose, and its first real error."""

import re
from collections import defaultdict
from dataclasses import dataclass, field

from sparkbuild.node.runtime.supervise import ENDED, STARTED

PHASES = {
    "joining the cluster": r"waiting for \d+ Ray nodes|headless multiproc executor",
    "loading": r"Loading model from scratch|Starting to load model|Loading \w+ checkpoint",
    "compiling": (
        r"for vLLM's torch\.compile|Dynamo bytecode|Compiling a graph|Autotuning process st"
    ),
    "capturing graphs": r"Capturing \w*\s?CUDA graph",
    "starting the API": r"Starting vLLM (API )?server",
}
# The name right after "Using", never the candidates that follow.
BACKENDS = {
    "moe": r"Using '?((?:FlashInfer )?\w+)'? (?:\w+ ){1,2}MoE (?:LoRA )?backend",
    "dense": r"Using (\w+) for \w+ GEMM|Selected (\w+Kernel) for",
    "attention": r"Using (\w+) attention backend|Using AttentionBackendEnum\.(\w+) backend",
    "sparkbuild": r"sparkbuild's kernels are (on|off)\b",
    "transport": r"NCCL INFO Using network (\w+)",
}
WARNINGS = {
    "FlashInfer kernels are disabled": "FlashInfer is off: the image lacks nvcc or ninja.",
    "slow and unoptimized emulation": "NVFP4 is emulated: no real kernel was found.",
    "Using default MoE config": (
        "Triton's MoE tiles are untuned; build.moe_configs takes tuned ones."
    ),
    r"Unknown vLLM environment variable detected: \w+": r"\g<0>; it is being ignored.",
    "NCCL INFO Using network Socket": (
        "NCCL fell back to sockets: RoCE is not in use. See 'doctor'."
    ),
    r"sparkbuild's kernels are off.*": r"\g<0>",
    "No available shared memory broadcast block": "A worker is slow: it is compiling, or it hangs.",
}
LESS_MEMORY = "Lower --gpu-mem or --max-model-len; 'sparkbuild plan' shows what fits."
REMEDIES = {
    "the watchdog stopped it": LESS_MEMORY,
    "Hardware limit: 101376": (
        "A Triton tile is too large for this GPU. Remove it from build.moe_configs."
    ),
    "is less than desired GPU memory": "Something else holds memory. Stop it, or lower --gpu-mem.",
    "To serve at least one request|No available memory for the cache": (
        "Lower --max-model-len, or raise --gpu-mem."
    ),
    "out of memory|OutOfMemoryError|signal 9 killed": LESS_MEMORY,
    "PTX was compiled with an unsupported toolchain": (
        "The driver is too old for this image. Use an older stack."
    ),
    r"FAILED: \[code=137\]": (
        "A compiler ran out of memory. Pass -e MAX_JOBS=1, or lower --gpu-mem."
    ),
    "Gloo connectFullMesh failed": (
        "The nodes cannot reach each other there. Choose another --eth-if."
    ),
    "Cannot access gated repo": "Accept the model's licence on its page, and set HF_TOKEN.",
    "LocalEntryNotFoundError|OfflineModeIsEnabled": (
        "It needs more from the hub. Pass -e HF_HUB_OFFLINE=0."
    ),
    "does not recognize this architecture|are not supported for now": (
        "This model needs a newer vLLM or Transformers."
    ),
    "trust_remote_code=True": (
        "If you trust the model's code, add 'trust-remote-code: true' to serve.args."
    ),
    "Failed to infer device type|No CUDA GPUs|no NVIDIA driver": (
        "The container has no GPU. Run 'sparkbuild doctor'."
    ),
    "no kernel image is available": "The image has no code for this GPU. Check build.arch.",
    "Address already in use": "Choose another --port or --master-port.",
    "error: (unrecognized arguments|argument )": (
        "This vLLM does not take that flag. Correct the recipe."
    ),
    "NCCL error|ncclSystemError": (
        "Check the links with 'sparkbuild doctor', and NCCL's lines in the log."
    ),
    "it could not be started": "The image needs vllm and a C compiler on its PATH.",
}
HARMLESS = re.compile(r"Skipping tactic|Failed to initialize cutlass TMA WS|\bWARNING\b|NCCL INFO")
# These only say that something else went wrong.
WRAPPERS = re.compile(
    r"Engine core initialization failed|EngineDeadError|WorkerProc initialization failed|"
    r"KeyboardInterrupt|CancelledError"
)
ERROR = re.compile(
    r"(?:^|[\])] )((?:\w+\.)*\w*(?:Error|Exception|OutOfResources)(?:: .*|$)|vllm[\w ]*: error: .*)"
)
ERROR_WORDS = re.compile("rror|Exception|OutOfResources")
CHATTER = re.compile(r"\bINFO\b|raise |\"")  # Source lines in a traceback quote errors too.
ALIVE = re.compile(
    r'Application startup complete|"POST \S+ HTTP/1\.1" 200|Avg generation throughput'
)
COLOUR = re.compile(r"\x1b\[[\d;]*[A-Za-z]")
LONGEST_LINE = 2000

_phases = {name: re.compile(pattern) for name, pattern in PHASES.items()}
_backends = {name: re.compile(pattern) for name, pattern in BACKENDS.items()}
_warnings = {re.compile(pattern): text for pattern, text in WARNINGS.items()}
_remedies = {re.compile(pattern): text for pattern, text in REMEDIES.items()}


def _remedy(text: str) -> str:
    return next((remedy for pattern, remedy in _remedies.items() if pattern.search(text)), "")


def _error_in(line: str) -> str:
    # ERROR is slow, and so is kept from the lines that cannot match it.
    if ERROR_WORDS.search(line) and (match := ERROR.search(line)):
        found = match[1]
    elif not CHATTER.search(line) and _remedy(line):
        found = line
    else:
        return ""
    return "" if HARMLESS.search(line) or WRAPPERS.search(line) else found


@dataclass
class ServerLog:
    phase: str = "starting"
    last_line: str = ""
    backends: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))
    warnings: list[str] = field(default_factory=list)
    has_served: bool = False
    characters: int = 0
    ended: str = ""  # The supervisor's account of it.
    _errors: list[str] = field(default_factory=list)

    def feed(self, text: str) -> None:
        self.characters += len(text)
        for line in COLOUR.sub("", text).splitlines():
            if line := line[:LONGEST_LINE].strip():
                self._read(line)

    def _read(self, line: str) -> None:
        if line.startswith(ENDED):
            self.ended = line.removeprefix(ENDED)
            return
        if line == STARTED or ALIVE.search(line):
            self.ended, self._errors = "", []  # It has outlived them.
            self.has_served = line != STARTED
        self.last_line = line
        self.phase = next((name for name, sign in _phases.items() if sign.search(line)), self.phase)
        for kind, pattern in _backends.items():
            if (match := pattern.search(line)) and (
                name := match[match.lastindex or 0]
            ) not in self.backends[kind]:
                self.backends[kind].append(name)
        for pattern, text in _warnings.items():
            if (match := pattern.search(line)) and (
                warning := match.expand(text)
            ) not in self.warnings:
                self.warnings.append(warning)
        if error := len(self._errors) < 20 and _error_in(line):
            self._errors.append(error)

    def cause(self) -> tuple[str, str]:
        """Why the server ended, and what to do."""
        ended = self.ended or "its container stopped"
        if "watchdog" in ended or not self._errors:
            last = (
                ""
                if "watchdog" in ended or not self.last_line
                else f". Its last line: {self.last_line}"
            )
            return ended + last, _remedy(ended)
        return self._errors[0], _remedy(self._errors[0]) or _remedy("\n".join(self._errors))
