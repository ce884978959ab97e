"""Time `check` beside `sparkrun recipe validate`, and print a Markdown table.

.venv/bin/python scripts/benchmark_check.py PATH/TO/sparkrun
"""

import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmark_launch import SPARKBUILD, interleaved, offline_in, row, timed

RECIPE = """\
recipe_version: "{version}"
name: Model {number}
model: org/model-{number}
container: vllm-node
defaults:
  port: 8000
  host: 0.0.0.0
  tensor_parallel: 1
  gpu_memory_utilization: 0.8
  max_model_len: {length}
env:
  VLLM_MARLIN_USE_ATOMIC_ADD: "1"
command: |
  vllm serve org/model-{number} \\
    --host {{host}} \\
    --port {{port}} \\
    --max-model-len {{max_model_len}} \\
    --gpu-memory-utilization {{gpu_memory_utilization}} \\
    --kv-cache-dtype fp8 \\
    --enable-prefix-caching \\
    --enable-auto-tool-choice \\
    --tool-call-parser qwen3_coder \\
    --reasoning-parser qwen3 \\
    --speculative-config '{{{{"method":"mtp","num_speculative_tokens":2}}}}' \\
    -tp {{tensor_parallel}}
"""


def main(sparkrun: str, folder: Path) -> None:
    offline, files = offline_in(folder), [folder / f"{number}.yaml" for number in range(500)]
    for number, file in enumerate(files):
        file.write_text(RECIPE.format(version=2 - number % 2, number=number, length=1024 + number))
    ours, theirs = interleaved(
        [
            lambda: timed(*offline, SPARKBUILD, "check", files[0]),
            lambda: timed(*offline, sparkrun, "recipe", "validate", files[0]),
        ],
        rounds=11,
    )
    print("| Case | Measured |\n|---|---|")
    row("One file", f"{ours:.2f} s; sparkrun {theirs:.2f} s, {theirs / ours:.1f} times as long")
    [many] = interleaved([lambda: timed(*offline, SPARKBUILD, "check", *files)], rounds=3)
    row("500 files in one call", f"{many:.2f} s")


if __name__ == "__main__":
    with TemporaryDirectory() as scratch:
        main(sys.argv[1], Path(scratch))
