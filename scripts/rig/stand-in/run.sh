#!/bin/bash
set -eu
install -m 755 server.py /usr/local/bin/vllm
