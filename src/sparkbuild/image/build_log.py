"""Reading BuildKit's plain output: which stages run, and what went wrong first."""

import re
from collections import deque
from dataclasses import dataclass, field

from sparkbuild.errors import BuildError, PrerequisiteError, SparkbuildError

LINE = re.compile(r"#(\d+) (.*)")
STEP = re.compile(r"\[(?:linux/\S+ )?([\w.-]+) +(\d+)/(\d+)\]")
OUTPUT = re.compile(r"\d+\.\d+ (.*)")
ERROR = re.compile(
    r"(?i)\b(error|fatal)( #[\w-]+)? *:|^(E|Err):|\w+Error:|no space left|exec format error|killed"
)
COMPLAINT = re.compile(r"(?i)\b(failed|error:|fatal:|no space left)")
KEPT_LINES = 40
MOST_NOTICES = 10
CACHED = "CACHED"
CANCELED = "CANCELED"
FAILED = "failed"
EXPORT = "export"  # We count it as a stage.

UNSUCCESSFUL = "did not complete successfully: "  # What precedes it is only the command.
DISK_FULL = "no space left|enough free space"
NEEDS_QEMU = "exec format error|invalid ELF image"
QEMU_REMEDY = "Another platform's image needs QEMU. Install qemu-user-static."
# The first match wins.
REMEDIES = {
    DISK_FULL: "Free disk space ('sparkbuild prune') and build again; finished steps are kept.",
    NEEDS_QEMU: QEMU_REMEDY,
    "killed|signal 9|code: 137|out of memory": (
        "A step ran out of memory. Stop other programs, such as a running model, and build again."
    ),
    r"\.(cu|cuh|hpp|h)[(:]\d+": (
        "Fix the source at that line, or pin the versions that the patch was written for."
    ),
    "hash mismatch|do not match the hashes": (
        "The index sent other bytes than the lock records. Check your mirror."
    ),
    r"certificate.*(verif|unknown|untrusted)|peer certificate": (
        "Point SSL_CERT_FILE at a bundle that has your proxy's or mirror's CA."
    ),
    "error reading from server|connect to the Docker daemon": (
        "The Docker engine stopped. Start it and build again; finished steps are kept."
    ),
    "no such host|pull access denied": (
        "A base image is missing. A cross build needs one for the builder's platform too."
    ),
    r"\b40[13]\b.*(unauthorized|forbidden)": "Check the index's login, in its URL or in ~/.netrc.",
    "resolving|dns error|unreachable|connect|timed out|failed to fetch|bridge|no package index|"
    "could not find a version": (
        "Check the network, proxy and index settings. "
        "If containers have no network here, add --network host."
    ),
}

FIX_THE_MOD = "Fix the mod's run.sh, or take it out of build.mods."
# For a mod, by its output. The first match wins.
MOD_REMEDIES = {
    r"nvidia-smi|cuda is (un|not )available|no nvidia driver|no cuda gpus|libcuda\.so": (
        "A mod runs in the build, where there is no GPU. Take that test out of its run.sh."
    ),
    r"could not resolve|unable to resolve|name resolution|network is unreachable|"
    r"failed to connect|connection (refused|timed out)": (
        "It downloads something. Check the network and add --network host if containers have "
        "none here, or put the file in the mod's folder and have run.sh use that."
    ),
    "command not found": "The image lacks that program. Have run.sh install it with apt-get.",
    r"hunks? .{0,20}(failed|ignored)|does not (apply|match)|could not be applied|anchor|"
    r"can't find file to patch|expected exactly|refusing to|no such file.{0,200}-packages/|"
    r"-packages/.{0,200}no such file": (
        "It seems to be written for another vLLM. If this one does not have the fault that it "
        "mends, take it out of build.mods. Otherwise name the image that it was written for "
        "under serve.image, or pin that image's vLLM under build.vllm."
    ),
}


def _first_remedy(remedies: dict[str, str], evidence: str) -> str | None:
    matching = (key for key in remedies if re.search(key, evidence, re.IGNORECASE))
    return next((remedies[key] for key in matching), None)


@dataclass
class Step:
    stage: str
    title: str
    last: bool  # Of its stage.
    tail: deque[str] = field(default_factory=lambda: deque(maxlen=KEPT_LINES))
    first_error: str = ""
    failure: str = ""
    outcome: str = ""


class BuildLog:
    def __init__(self, mods: list[str]) -> None:
        self.steps: dict[str, Step] = {}
        self.notices: list[str] = []  # Some mods print a failure and still exit with 0.
        self._mods = {f"mod-{number}": f"mod {name}" for number, name in enumerate(mods, 1)}
        self._loose: deque[str] = deque(maxlen=KEPT_LINES)

    def feed(self, line: str) -> Step | None:
        """Return the step that this line is about, if it is one to show."""
        numbered = LINE.fullmatch(line)
        if not numbered:
            self._loose.append(line)
            return None
        number, text = numbered.groups()
        if number not in self.steps:
            self.steps[number] = self._new_step(text)
        step = self.steps[number]
        if text.startswith("ERROR"):
            step.failure = text.removeprefix("ERROR").lstrip(": ")
            step.outcome = FAILED
        elif text in (CACHED, CANCELED):
            step.outcome = text
        elif text.startswith("DONE "):
            step.outcome = f"done in {text.removeprefix('DONE ').removesuffix('s')} s"
        elif output := OUTPUT.fullmatch(text):
            self._record(step, output[1])
        return step if step.title else None

    def _new_step(self, heading: str) -> Step:
        if named := STEP.match(heading):
            stage, position, count = named.groups()
            title = self._mods.get(stage, stage.removeprefix("sparkbuild-"))
            if count != "1":
                title += f" {position}/{count}"
            return Step(stage, title, last=position == count)
        title = EXPORT if heading.startswith("exporting") else ""
        return Step(title, title, last=True)

    def _record(self, step: Step, output: str) -> None:
        step.tail.append(output)
        if not step.first_error and ERROR.search(output):
            step.first_error = output.strip()
        is_notice = output.startswith("notice: ")
        mod_complains = step.stage in self._mods and COMPLAINT.search(output)
        if (is_notice or mod_complains) and len(self.notices) < MOST_NOTICES:
            self.notices.append(f"{step.title} printed: {output.strip()}")

    def stage_finished(self, stage: str) -> bool:
        last_steps = [step for step in self.steps.values() if step.stage == stage and step.last]
        return any(step.outcome not in ("", CANCELED, FAILED) for step in last_steps)

    def _failed_step(self) -> Step:
        """The one that failed by itself. If none did, one that stands for buildx."""
        for step in self.steps.values():
            if step.failure and "canceled" not in step.failure:
                return step
        for line in self._loose:
            if ERROR.search(line):
                return Step("", "", last=True, failure=line.removeprefix("ERROR: "))
        return Step("", "", last=True, failure="buildx gave no reason")

    def failure(self, log_path: str) -> SparkbuildError:
        step = self._failed_step()
        where = f"The whole log is in {log_path}"
        output = "\n".join(step.tail)
        status = step.failure.rpartition(UNSUCCESSFUL)[2]
        if step.stage in self._mods and not re.search(DISK_FULL, output + step.failure, re.I):
            remedy = f"{_first_remedy(MOD_REMEDIES, output) or FIX_THE_MOD}\n{where}"
            return BuildError(f"{step.title} failed ({status}). Its output:\n{output}", remedy)
        last_words = step.tail[-1] if step.tail else step.failure
        cause = step.first_error or last_words
        message = f"{step.title or 'the build'} failed: {cause}"
        # Tools often give the cause in the lines around their error.
        evidence = f"{cause}\n{output}\n{status}"
        if advice := _first_remedy(REMEDIES, evidence):
            kind = PrerequisiteError if advice == QEMU_REMEDY else BuildError
            return kind(message, f"{advice}\n{where}")
        return BuildError(message, where)
