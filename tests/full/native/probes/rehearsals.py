"""Rehearse each case in /cases.json, importing vLLM only once. Print each one's whole output."""

import json
import os
import sys
from pathlib import Path

from sparkbuild.inside.rehearsal import gpu
from sparkbuild.inside.rehearsal.__main__ import rehearse, report


def note_connection(event, arguments):
    if event == "socket.connect" and isinstance(arguments[1], tuple):
        print(f"connects to {arguments[1][0]}:{arguments[1][1]}", flush=True)


def output_of(words, variables, with_offer=False):
    log = Path("/tmp/case.log")
    if not (child := os.fork()):
        file = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
        for stream in (1, 2):
            os.dup2(file, stream)
        os.environ.update(variables)
        for cached in vars(flashinfer).values():  # It has read the variables already.
            if forget := getattr(cached, "cache_clear", None):
                forget()
        report(rehearse(121, words, with_offer))
        os._exit(0)
    os.waitpid(child, 0)
    return log.read_text()


sys.addaudithook(note_connection)
gpu.install(121)
import vllm.v1.worker.gpu.model_runner  # noqa: E402, F401
from vllm.utils import flashinfer  # noqa: E402

from sparkbuild.inside.rehearsal import engine, settings  # noqa: E402, F401

cases = json.loads(Path("/cases.json").read_text())
print(json.dumps({name: output_of(*case) for name, case in cases.items()}))
