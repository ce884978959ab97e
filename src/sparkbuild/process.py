"""The one module that starts processes on the host."""

import ctypes
import os
import shutil
import signal
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import NoReturn

from sparkbuild.errors import PrerequisiteError

PR_SET_PDEATHSIG = 1


def require(program: str) -> None:
    if shutil.which(program) is None:
        raise PrerequisiteError(f"{program} is not installed", f"Install {program} and try again.")


def _interrupted_when_we_die() -> Callable[[], object] | None:
    """Or a build would go on in the engine after we were killed."""
    if sys.platform != "linux":
        return None
    return partial(ctypes.CDLL(None).prctl, PR_SET_PDEATHSIG, signal.SIGINT)


def stream(
    command: Sequence[str],
    on_line: Callable[[str], None],
    env: Mapping[str, str] | None = None,
    stderr: int | None = subprocess.STDOUT,
) -> int:
    """Run a command, pass on each line of its output, and return its exit status."""
    require(command[0])
    with subprocess.Popen(
        command,
        env={**os.environ, **(env or {})},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=stderr,
        encoding="utf-8",
        errors="replace",
        preexec_fn=_interrupted_when_we_die(),
    ) as child:
        try:
            for line in child.stdout or ():
                on_line(line.rstrip("\n"))
        except BaseException:
            # An interrupt, unlike a kill, lets buildx cancel its steps in the engine.
            child.send_signal(signal.SIGINT)
            try:
                child.communicate(timeout=15)
            finally:
                child.kill()
            raise
    return child.returncode


def capture(command: Sequence[str], env: Mapping[str, str] | None = None) -> tuple[int, str]:
    lines: list[str] = []
    status = stream(command, lines.append, env)
    return status, "\n".join(lines)


def ask(command: Sequence[str], question: str) -> tuple[int, str]:
    """A command's exit status and stdout, given `question` on stdin. Its stderr is ours."""
    require(command[0])
    done = subprocess.run(
        command, input=question, stdout=subprocess.PIPE, encoding="utf-8", errors="replace"
    )
    return done.returncode, done.stdout


def become(command: Sequence[str]) -> NoReturn:
    """Hand the terminal, its signals and our exit status over to another program."""
    require(command[0])
    os.execvp(command[0], list(command))


def start_detached(command: Sequence[str]) -> subprocess.Popen[bytes]:
    """A child on pipes, out of reach of Ctrl-C: it has cleaning up to do when we leave."""
    require(command[0])
    return subprocess.Popen(
        command,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        process_group=0,
    )


def finish(child: subprocess.Popen[bytes], seconds: float) -> None:
    try:
        child.wait(seconds)
    except subprocess.TimeoutExpired:
        child.kill()
        child.wait()
