"""Asking a server what every working model knows. /health stays green while output is garbage."""

import math
import re
from collections.abc import Callable
from typing import Any

from sparkbuild.errors import VerificationError

Ask = Callable[[str, object], tuple[int, Any]]  # A path and a body, to a status and an answer.

# Each with what its answer must hold. Even a model of 135M parameters knows them.
QUESTIONS = {
    "What is the capital of France?": "paris",
    "Which language do people speak in Spain?": "spanish",
}
OPENINGS = {"Monday, Tuesday, Wednesday,": "thursday", "11, 12, 13, 14, 15,": "16"}
QUERY = "What is the capital of France?"
DOCUMENTS = ("Knead the dough, and let it rise overnight.", "Paris is the capital of France.")
# A short piece eight times, or a long one four times. A rule under a heading is no loop.
LOOP = re.compile(r"(?s)(?![-=_ ]{8})(?:(.{1,20}?)\1{7,}|(.{20,200}?)\2{3,})")
NO_ROUTE = (404, 405, 501)
REMEDY = (
    "The model, its kernels or its settings are at fault. Try another backend, or read the log."
)


def garbage(text: str) -> str | None:
    """What is wrong with a reply, whatever the question was."""
    if not text.strip():
        return "is empty"
    if not any(map(str.isalnum, text)):
        return "has no letters or digits"
    if text.count("\ufffd") > 3:
        return "is not valid text"
    repeats = (match[0] for match in LOOP.finditer(text[-2000:]))
    return "goes round in a loop" if any(len(repeat) >= 40 for repeat in repeats) else None


def _failure(what: str) -> VerificationError:
    return VerificationError(f"the server is up, but {what}", REMEDY)


def _answer(ask: Ask, path: str, body: object) -> Any:
    status, answer = ask(path, body)
    if status != 200:
        raise _failure(
            f"{path} gives {f'HTTP {status}' if status else 'no answer'}: {str(answer)[:300]}"
        )
    return answer


def _reply(choice: dict[str, Any]) -> str:
    message = choice.get("message") or {}
    parts = (
        message.get("reasoning") or message.get("reasoning_content"),
        message.get("content"),
        choice.get("text"),
    )
    return "\n".join(filter(None, parts))


def _generates(ask: Ask, model: dict[str, Any], chat: bool) -> str:
    room = max((model.get("max_model_len") or 4096) - 128, 16)
    for asked, expected in (QUESTIONS if chat else OPENINGS).items():
        body: dict[str, object] = {"model": model["id"], "temperature": 0}
        if chat:
            body["messages"] = [{"role": "user", "content": asked}]
        else:
            body["prompt"] = asked
        # A reasoning model may need longer. A base model never stops, and soon repeats itself.
        for tokens in (96, 2048) if chat else (12,):
            path = "/v1/chat/completions" if chat else "/v1/completions"
            choice = _answer(ask, path, body | {"max_tokens": min(tokens, room)})["choices"][0]
            text = _reply(choice)
            fault, right = garbage(text), expected in text.lower()
            if right or choice.get("finish_reason") != "length" or (fault and text):
                break
        if fault or not right:
            raise _failure(f"its reply to {asked!r} {fault or 'is wrong'}: {text[:120]!r}")
    return f"{len(QUESTIONS)} known answers are right"


def _ranks(scores: list[float], what: str) -> str:
    if not (all(map(math.isfinite, scores)) and scores[1] > scores[0]):
        raise _failure(f"its {what} do not put the relevant text first: {scores}")
    return f"its {what} put the relevant text first"


def _embeds(ask: Ask, model: dict[str, Any]) -> str:
    data = _answer(ask, "/v1/embeddings", {"model": model["id"], "input": [QUERY, *DOCUMENTS]})[
        "data"
    ]
    query, *documents = (entry["embedding"] for entry in sorted(data, key=lambda e: e["index"]))
    cosines = [
        sum(a * b for a, b in zip(query, each, strict=True))
        / (math.hypot(*query) * math.hypot(*each) or math.nan)
        for each in documents
    ]
    return _ranks(cosines, "embeddings")


def _reranks(ask: Ask, model: dict[str, Any]) -> str:
    body = {"model": model["id"], "query": QUERY, "documents": DOCUMENTS}
    ranked = sorted(_answer(ask, "/v1/rerank", body)["results"], key=lambda entry: entry["index"])
    return _ranks([entry["relevance_score"] for entry in ranked], "scores")


def _check(ask: Ask) -> str:
    model = _answer(ask, "/v1/models", None)["data"][0]
    hello = {"model": model["id"], "max_tokens": 1}
    status, answer = ask(
        "/v1/chat/completions", hello | {"messages": [{"role": "user", "content": "Hi"}]}
    )
    if status not in NO_ROUTE:
        # A base model has no chat template.
        return _generates(ask, model, chat=not (status == 400 and "template" in str(answer)))
    if ask("/v1/embeddings", {"model": model["id"], "input": "Hi"})[0] not in NO_ROUTE:
        return _embeds(ask, model)
    if ask("/v1/rerank", {})[0] not in NO_ROUTE:
        return _reranks(ask, model)
    message = "the server neither generates, embeds nor reranks, so its output cannot be checked"
    raise VerificationError(message, "Pass --ignore output.")


def check_output(ask: Ask) -> str:
    """Say what was right, or raise."""
    try:
        return _check(ask)
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise _failure(f"its answer is not in OpenAI's form ({error!r})") from None
