"""When a launch asks the real vLLM, and when it downloads."""

import json
from uuid import uuid4

import pytest
from rig.hub import MODEL, Hub, with_shards
from support import NATIVE, cli, write, write_mod

from .reconstructed import write_without_weights

pytestmark = pytest.mark.full

CONFIG = {"architectures": ["LlamaForCausalLM"], "model_type": "llama", "num_hidden_layers": 2}
REFUSED = {"max-model-len": 2048, "enable-chunked-prefill": False, "max-num-batched-tokens": 512}
SHARD_BYTES = 4 << 20


def test_a_refusal_stops_the_download_or_comes_before_it(
    built, native_recipe, tmp_path, made_up_gpu, remove_new_images, monkeypatch
):
    content = {"extends": str(native_recipe), "model": MODEL}
    content["serve"] = {"args": REFUSED | {"speculative-config": None}}
    content["build"] = {"mods": ["no-usage-stats", write_mod(tmp_path, "new", f"# {uuid4()}")]}
    recipe = write(tmp_path / "refused.yaml", json.dumps(content))
    options = ("-r", recipe, "--solo", "--platform", NATIVE, "--port", 18434, "--no-verify")
    model = write_without_weights(tmp_path / "model", CONFIG)
    with Hub(with_shards(model, 1, SHARD_BYTES)).serving() as hub:
        hub.stalled.update(name for name, file in hub.files.items() if file.is_big)
        monkeypatch.setenv("HF_ENDPOINT", hub.url)
        monkeypatch.setenv("HF_HUB_DOWNLOAD_TIMEOUT", "600")
        with_no_image = cli("launch", *options, expect=2).stderr
        with_the_image = cli("launch", *options, expect=2).stderr

    assert all("smaller than max_model_len" in said for said in (with_no_image, with_the_image))
    assert with_no_image.index("Downloading some") < with_no_image.index("the image: done")
    [partial] = tmp_path.glob("huggingface/hub/*/blobs/*.incomplete")
    assert partial.stat().st_size > SHARD_BYTES / 2
    assert "Downloading" not in with_the_image
