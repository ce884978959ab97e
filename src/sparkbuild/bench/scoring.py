"""Asking a server how likely it finds each token of a fixed text."""

import math
import re
import zlib
from itertools import accumulate
from pathlib import Path
from typing import Any

from sparkbuild.bench.results import Answers, Passage
from sparkbuild.launch.output_check import Ask

# Written by a model for this purpose: prose, code, arithmetic, and four languages beside English.
PASSAGES = Path(__file__).with_name("passages.txt")
BETWEEN_PASSAGES = "\n---\n"
# A first token has no probability, and only some tokenizers put one of their own before the text.
# So scoring starts after these words, for every model at the same place.
LEAD_IN = "A text"
ECHOED_LEAD_IN = re.compile("A.?text")  # Decoded one by one, tokens may lose or mark their space.
ROUTE = "/v1/completions"


class UnscoredError(Exception):
    pass


def passages() -> list[str]:
    return PASSAGES.read_text("utf-8").strip().split(BETWEEN_PASSAGES)


def _digest(words: list[str]) -> str:
    return f"{zlib.crc32(ascii(words).encode()):08x}"


def _read(logprobs: dict[str, Any]) -> Passage:
    tokens = logprobs["tokens"]
    has_lead_in = [bool(ECHOED_LEAD_IN.search(text)) for text in accumulate(tokens)]
    scored = slice(has_lead_in.index(True) + 1, -1)  # The last token is the server's own.
    values = logprobs["token_logprobs"][scored]
    if not (values and all(map(math.isfinite, values))):
        raise UnscoredError("its log-probabilities are not all numbers")
    return Passage(
        tokens=_digest(tokens[scored]),
        logprob=math.fsum(values),
        likeliest=[max(top, key=top.get) for top in logprobs["top_logprobs"][scored]],
    )


def _ask(ask: Ask, path: str, body: object) -> Any:
    status, answer = ask(path, body)
    if status != 200:
        outcome = f"HTTP {status}" if status else "no answer"
        raise UnscoredError(f"{path} gives {outcome}: {str(answer)[:200]}")
    return answer


def score(ask: Ask) -> Answers:
    """One short passage at a time, as vLLM holds the whole vocabulary's scores for each token."""
    scored = []
    try:
        model = _ask(ask, "/v1/models", None)["data"][0]["id"]
        body = {"model": model, "echo": True, "logprobs": 1, "max_tokens": 1, "temperature": 0}
        for passage in passages():
            answer = _ask(ask, ROUTE, body | {"prompt": f"{LEAD_IN}\n\n{passage}"})
            scored.append(_read(answer["choices"][0]["logprobs"]))
    except UnscoredError as error:
        return Answers(why_not=str(error))
    except AttributeError, LookupError, TypeError, ValueError:
        return Answers(why_not=f"{ROUTE} does not give the log-probabilities of a prompt")
    return Answers(passages=scored)
