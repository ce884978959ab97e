"""The models and files that a server reads: which they are, and where each node keeps them."""

import hashlib
import os
import re
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from sparkbuild.errors import PrerequisiteError, UsageError
from sparkbuild.launch.shape import Model, shipped_model
from sparkbuild.node import folders, models, weights

WEIGHTS = ("weights",)
TOKENIZER = ("tokenizer",)
MOST_NAMED = 3  # Damaged files in one message.


@dataclass(frozen=True)
class Asset:
    source: str  # A Hugging Face repository, or an absolute path on this machine.
    needs: tuple[str, ...]  # What a complete copy has.
    revision: str = "main"
    revision_key: str = "revision"  # The setting that chooses it.

    @property
    def is_local(self) -> bool:
        return self.source.startswith("/")

    @property
    def copy_name(self) -> str:
        """Its folder on other nodes. Its own path would give away this machine's home."""
        name = re.sub(r"[^\w.-]+", "-", Path(self.source).name, flags=re.ASCII)
        return f"{name}-{hashlib.sha256(os.fsencode(self.source)).hexdigest()[:8]}"

    @property
    def is_file(self) -> bool:
        return self.is_local and Path(self.source).is_file()

    @property
    def argument(self) -> str:
        """Its name in the container."""
        if not self.is_local:
            return self.source
        folder = f"/models/{self.copy_name}"
        return f"{folder}/{Path(self.source).name}" if self.is_file else folder

    def wanted(self, on_this_machine: bool, hashed: bool, commit: str = "") -> models.Wanted:
        path = self.source if on_this_machine else self.copy_name
        return {
            "repository": "" if self.is_local else self.source,
            "revision": self.revision,
            "commit": commit,
            "path": path if self.is_local else "",
            "needs": list(self.needs),
            "hashed": hashed,
        }


def _token_in(file: Path) -> str:
    token = file.read_text("utf-8-sig", "replace").strip()
    if not re.fullmatch("[!-~]*", token):
        raise UsageError(f"{file} does not hold a plain token", "Run 'hf auth login' again.")
    return token


def hub_token(secrets: Mapping[str, str]) -> str | None:
    """By huggingface_hub's rules, without the time that importing it takes."""
    for variables in (secrets, os.environ):
        for name in ("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"):
            if token := variables.get(name, "").strip():
                return token
    # Another tool's container may have left it to root. Most launches need no token.
    file = folders.hub_token_file()
    if not (file.is_file() and os.access(file, os.R_OK)):
        return None
    return _token_in(file) or None


def hub_is_switched_off(env: Mapping[str, str] = frozendict()) -> bool:
    """By huggingface_hub's rules, without the time that importing it takes.

    `env` is a server's own, which comes before ours.
    """
    settings = (
        variables.get(name)
        for name in ("HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE")
        for variables in (env, os.environ)
    )
    return next(filter(None, settings), "").upper() in ("1", "ON", "YES", "TRUE")


def ownership_repair(paths: Sequence[str]) -> str:
    command = f'sudo chown -R "$USER" {shlex.join(paths)}'
    return f"A container that ran as root may have left that. Run: {command}"


def model_of(copy: models.Copy) -> Model:
    return Model.read(copy["config"], copy["shards"], "its files")


def known_models(assets: Sequence[Asset]) -> list[Model | None]:
    """The model and its drafts, as far as this machine knows them without a network."""
    found = []
    for asset in assets:
        if "weights" in asset.needs:
            copy = models.describe(asset.wanted(on_this_machine=True, hashed=False))
            if copy["damaged"]:
                raise not_whole(asset, copy)
            found.append(model_of(copy) if copy["complete"] else shipped_model(asset.source))
    return found


def incomplete(asset: Asset) -> PrerequisiteError:
    remedy = "It needs config.json, every file of its weights, and its tokenizer."
    return PrerequisiteError(f"{asset.source} does not hold a whole model", remedy)


def not_whole(asset: Asset, copy: models.Copy) -> PrerequisiteError:
    damaged = copy["damaged"]  # What is wrong with each file.
    if not damaged:
        return incomplete(asset)
    named = list(damaged)[:MOST_NAMED]
    faults = "; ".join(f"{name} {damaged[name]}" for name in named)
    message = f"in {copy['folder']}, {faults}"
    if len(damaged) > len(named):
        message += f"; and {len(damaged) - len(named)} more files are damaged"
    sources = [copy["files"][name]["source"] for name in damaged]
    if weights.UNREADABLE in damaged.values():
        remedy = ownership_repair(sorted({str(Path(source).parent) for source in sources}))
    elif asset.is_local:
        remedy = "Copy or download what is damaged again. In a git clone, run 'git lfs pull'."
    else:
        remedy = f"Delete what is damaged, and launch will fetch it again: rm {shlex.join(sources)}"
    return PrerequisiteError(message, remedy)


def pin_advice(asset: Asset, whole_commits: Sequence[str]) -> str:
    """For a revision that is not in the cache, where others are."""
    if not whole_commits:
        return ""
    return (
        f"The cache does not have all of {asset.revision}, but it has the whole model at "
        f"{' and '.join(whole_commits)}. To serve that, write "
        f"'{asset.revision_key}: {whole_commits[0]}' under serve.args."
    )
