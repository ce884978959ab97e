"""The text of `python3 -c`: read sparkbuild.node as a zip from stdin, and run its agent."""

import os
import sys

if sys.version_info < (3, 11):  # noqa: UP036
    sys.exit("its python3 is older than 3.11")
archive = os.memfd_create("sparkbuild")
os.write(archive, sys.stdin.buffer.read(int(sys.stdin.buffer.readline())))
sys.path.insert(0, f"/proc/self/fd/{archive}")

from sparkbuild.node import agent  # noqa: E402

agent.main()
