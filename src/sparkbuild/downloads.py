"""Downloads: files from the user's package index, kept in the cache by hash, and plain URLs."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import httpx2
from packaging.version import Version

from sparkbuild import paths, terminal
from sparkbuild.errors import HostError
from sparkbuild.inside import fetch
from sparkbuild.network import Network

REMEDY = "Check the network and your index, proxy and certificate settings, then try again."


def folder() -> Path:
    return paths.cache() / "downloads"


@contextmanager
def _explained(name: str, network: Network) -> Iterator[None]:
    try:
        yield
    except (fetch.FetchError, httpx2.HTTPError) as error:
        raise HostError(network.redact(f"cannot download {name}: {error}"), REMEDY) from None


def cached(locked: Mapping[str, str], network: Network) -> Path:
    """The file that a lock's entry names, downloaded and checked if it is not here yet."""
    target = folder() / locked["sha256"]
    if not target.exists():
        terminal.notice(f"Downloading {locked['file']}")
        with _explained(locked["file"], network), paths.replacing(target) as partial:
            fetch.fetch(locked, partial, network.variables())
    return target


def chunks(url: str, network: Network, timeout: float = 120) -> Iterator[bytes]:
    import requests

    verify = str(network.ca_bundle or "") or True
    try:
        with requests.get(url, stream=True, timeout=timeout, verify=verify) as answer:
            answer.raise_for_status()
            yield from answer.iter_content(1 << 20)
    except requests.RequestException as error:
        raise HostError(f"cannot download {url}: {error}", "Check the URL and network.") from None


def identify(name: str, version: str, suffix: str, network: Network) -> dict[str, str]:
    """Find a release's file with this suffix, and return what a lock says of it."""
    with _explained(f"{name} {version}", network):
        session, found = fetch.find(name, version, network.variables())
        package = next((each for each in found if each.link.filename.endswith(suffix)), None)
        if package is None:
            raise fetch.FetchError(f"no package index that answered offers its {suffix} file")
        link = package.link
        digest = (link.hash_option or {}).get("sha256", [""])[0]
        digest = digest or fetch.download(session, link, Path(os.devnull))
    return {"name": name, "version": str(package.version), "file": link.filename, "sha256": digest}


def releases(name: str, network: Network) -> set[Version]:
    with _explained(name, network):
        _, found = fetch.find(name, fetch.LATEST, network.variables())
    return {Version(str(each.version)) for each in found}
