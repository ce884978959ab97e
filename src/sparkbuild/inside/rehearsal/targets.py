"""Naming a model's large 16-bit layers in the patterns of vLLM's `quantization-config.targets`."""

import re
from collections import defaultdict
from collections.abc import Collection, Mapping
from fnmatch import fnmatchcase

NUMBER = re.compile(r"(?<=\.)\d+(?=\.)")
SMALLEST_SHARE = 0.01  # Of a token's bytes. A smaller kind of layer is not worth its error.


def _exactly(kind: str, names: Collection[str]) -> str:
    """For a kind of layer that the checkpoint quantised in some places."""
    numbers = zip(*(NUMBER.findall(name) for name in names), strict=True)
    first, *rest = (re.escape(piece) for piece in kind.split("*"))
    pattern = first
    for choices, piece in zip(numbers, rest, strict=True):
        pattern += f"({'|'.join(sorted(set(choices), key=int))}){piece}"
    return f"re:{pattern}$"


def patterns(
    wanted: Mapping[str, float], others: Collection[str], total: float
) -> dict[str, float]:
    """Each with the bytes that a token reads of its layers, as `wanted` has them for each layer.

    No pattern matches one of the `others`.
    """
    kinds = defaultdict(list)
    for name in wanted:
        kinds[NUMBER.sub("*", name)].append(name)
    found = {}
    for kind, names in kinds.items():
        size = sum(wanted[name] for name in names)
        if size < SMALLEST_SHARE * total:
            continue
        if not any(fnmatchcase(other, kind) for other in others):
            found[kind] = size
            continue
        exact = _exactly(kind, names)
        if not any(re.match(exact.removeprefix("re:"), other) for other in others):
            found[exact] = size
    return found
