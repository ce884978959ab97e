"""How a server's container sees its models and the user's files."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

from sparkbuild.errors import UsageError
from sparkbuild.launch.assets import Asset
from sparkbuild.launch.deployment import Deployment
from sparkbuild.launch.site import Site
from sparkbuild.node import hub_cache
from sparkbuild.recipe.model import MOUNT


def for_any_node(mount: str, folder: Path) -> str:
    """A source under this home becomes ~/..., which each node expands for itself."""
    if not re.fullmatch(MOUNT, mount):
        raise UsageError(f"-v {mount} is not a mount", "Write SOURCE:/TARGET, and :ro if you like.")
    source, _, rest = mount.partition(":")
    names_a_volume = re.fullmatch(r"\w[\w.-]*", source)
    if source.startswith("~") or names_a_volume:
        return mount
    path = Path(os.path.normpath(folder.absolute() / source))
    home = Path.home()
    if path.is_relative_to(home) and home != Path("/"):
        path = Path("~", path.relative_to(home))
    return f"{path}:{rest}"


def volume(source: str, target: str, mode: str = "") -> list[str]:
    if ":" in source + target:
        raise UsageError(f"Docker cannot mount {source}", "Rename it to have no colon.")
    return ["-v", f"{source}:{target}{mode}"]


def _own_files(asset: Asset, index: int, site: Site) -> Iterator[str]:
    if not site.local:
        copy = Path(site.account["cache"], "files", asset.copy_name)
        source = copy / Path(asset.source).name if asset.is_file else copy
        yield from volume(str(source), asset.argument, ":ro")
        return
    files = site.copies[index]["files"] if site.copies and not asset.is_file else {}
    folder = os.path.realpath(asset.source)
    if all(file["source"] == f"{folder}/{name}" for name, file in files.items()):
        yield from volume(asset.source, asset.argument, ":ro")
        return
    # A link out of the folder, as in a Hugging Face snapshot, would dangle in the container.
    for name, file in files.items():
        yield from volume(file["source"], f"{asset.argument}/{name}", ":ro")


def _our_ref(site: Site, index: int) -> str:
    return f"{site.account['state']}/refs/{site.copies[index]['commit']}"


def ref_files(site: Site) -> dict[str, str]:
    """Where a node's branch is at another commit, its server is shown a ref of ours instead."""
    moved = [index for index, view in site.views.items() if view["other_ref"]]
    return {_our_ref(site, index): site.copies[index]["commit"] for index in moved}


def _hub(deployment: Deployment, site: Site) -> Iterator[str]:
    mode = "" if deployment.online else ":ro"
    sources = {str(hub_cache.IN_CONTAINER): site.account["hub"]}
    for view in site.views.values():
        sources |= view["mounts"]
    for target, source in sources.items():
        yield from volume(source, target, mode)
    for index, view in site.views.items():
        if view["other_ref"]:
            yield from volume(_our_ref(site, index), view["other_ref"], ":ro")


def models(deployment: Deployment, site: Site) -> Iterator[str]:
    yield from _hub(deployment, site)
    for index, asset in enumerate(deployment.assets):
        if asset.is_local:
            yield from _own_files(asset, index, site)


def at_home(mount: str, home: str) -> str:
    return re.sub(r"^~(?=[/:])", lambda _: home, mount)


def users_own(deployment: Deployment, site: Site) -> Iterator[str]:
    for mount in deployment.mounts:
        yield from ("-v", at_home(mount, site.account["home"]))
