"""What `tune` and `bench --kernels` run on the GPU, in the image."""

import json

PREFIX = "sparkbuild-tuning "


def say(**event: object) -> None:
    print(f"\n{PREFIX}{json.dumps(event)}", flush=True)
