"""Where things are on this node. Only a node knows its own home."""

import os
from pathlib import Path
from typing import TypedDict

MODULES = "modules"  # FlashInfer's, in the cache's files: a folder for each image.
REHEARSALS = "rehearsals"  # There too: models without their weights, and what vLLM said of them.


class Account(TypedDict):
    user: str  # uid:gid
    groups: list[int]  # The others that the user is in.
    home: str
    cache: str
    state: str
    hub: str


def _setting(name: str, default: Path) -> Path:
    expanded = os.path.expandvars(os.environ.get(name) or default)
    return Path(expanded).expanduser().absolute()


def cache() -> Path:
    return _setting("XDG_CACHE_HOME", Path.home() / ".cache") / "sparkbuild"


def cached_files() -> Path:
    """Compiled modules, and our copies of the user's own files."""
    return cache() / "files"


def state() -> Path:
    return _setting("XDG_STATE_HOME", Path.home() / ".local/state") / "sparkbuild"


def _hub_home() -> Path:
    return _setting("HF_HOME", cache().with_name("huggingface"))


def hub() -> Path:
    """The Hugging Face cache, by the rules of huggingface_hub."""
    by_older_name = _setting("HUGGINGFACE_HUB_CACHE", _hub_home() / "hub")
    return _setting("HF_HUB_CACHE", by_older_name)


def hub_token_file() -> Path:
    return _setting("HF_TOKEN_PATH", _hub_home() / "token")


def nearest_existing(path: Path) -> Path:
    return next(each for each in (path, *path.parents) if os.access(each, os.F_OK))


def host_name() -> str:
    return os.uname().nodename


def account() -> Account:
    return {
        "user": f"{os.getuid()}:{os.getgid()}",
        "groups": sorted(set(os.getgroups()) - {os.getgid()}),
        "home": str(Path.home()),
        "cache": str(cache()),
        "state": str(state()),
        "hub": str(hub()),
    }
