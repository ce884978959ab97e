import pytest
from hypothesis import given
from hypothesis import strategies as st

from sparkbuild.errors import VerificationError
from sparkbuild.serving.output_check import check_output, garbage

RIGHT = "That is Paris. There it is Spanish."


def server(**routes):
    def ask(path, body):
        if path == "/v1/models":
            return 200, {"data": [{"id": "m", "max_model_len": 4096}]}
        answer = routes.get(path.removeprefix("/v1/").replace("/", "_"), (404, {}))
        answer = answer(body) if callable(answer) else answer
        return answer if isinstance(answer, tuple) else (200, answer)

    return ask


def chat(finish="stop", **message):
    return {"choices": [{"message": message, "finish_reason": finish}]}


@pytest.mark.parametrize(
    "answer",
    [
        chat(content=RIGHT),
        chat("length", content=None, reasoning=f"The user asks something easy. {RIGHT}"),
        chat(content="Done.", reasoning_content=RIGHT),
        lambda body: (
            chat(content=RIGHT) if body["max_tokens"] > 1000 else chat("length", content=None)
        ),
    ],
)
def test_right_and_reasoning_replies_pass(answer):
    assert "right" in check_output(server(chat_completions=answer))


@pytest.mark.parametrize(
    ("answer", "said"),
    [
        (chat("length", content="!" * 200), "no letters"),
        (chat("length", content="Paris " * 60), "loop"),
        (chat("length", content=RIGHT + " and so on" * 12), "loop"),
        (chat(content=RIGHT + "!" * 90), "loop"),
        (chat(content=None), "empty"),
        (chat(content="London, of course."), "is wrong"),
        (chat(content=RIGHT + "\ufffd" * 5), "not valid text"),
        ((500, "oops"), "HTTP 500"),
        ((400, {"error": "bad settings"}), "HTTP 400"),
        ({"choices": []}, "OpenAI's form"),
    ],
)
def test_garbage_fails(answer, said):
    with pytest.raises(VerificationError, match=said):
        check_output(server(chat_completions=answer))


def test_a_base_model_continues_text():
    refusal = (400, {"error": "you must provide a chat template"})
    assert check_output(
        server(chat_completions=refusal, completions={"choices": [{"text": " Thursday, 16"}]})
    )


@pytest.mark.parametrize(
    "vectors",
    [[[1, 0], [1, 0], [0, 1]], [[0, 0]] * 3, [[1, 1]] * 3, [[float("nan"), 1]] * 3, [[None]] * 3],
)
def test_useless_embeddings_fail(vectors):
    data = [{"index": index, "embedding": vector} for index, vector in enumerate(vectors)]
    with pytest.raises(VerificationError):
        check_output(server(embeddings={"data": data}))


def test_a_reranker_with_the_wrong_order_and_a_server_that_cannot_be_asked_fail():
    results = [{"index": 0, "relevance_score": 0.9}, {"index": 1, "relevance_score": 0.1}]
    with pytest.raises(VerificationError, match="scores"):
        check_output(server(rerank={"results": results}))
    with pytest.raises(VerificationError, match="cannot be checked"):
        check_output(server())


@given(
    st.text(st.characters(exclude_characters="-=_ "), min_size=1, max_size=12), st.text(max_size=50)
)
def test_anything_repeated_is_garbage(piece, opening):
    assert garbage(opening + piece * 200)
