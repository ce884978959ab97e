#!/usr/bin/env python3
"""Real models on the CPU: `transformers serve` for chat, and vLLM's routes for the others."""

import argparse
import os

parser = argparse.ArgumentParser(allow_abbrev=False)
for name in ("command", "model", "--host", "--port", "--convert"):
    parser.add_argument(name)
flags = parser.parse_known_args()[0]
if not flags.convert:
    address = ["--host", flags.host, "--port", flags.port]
    os.execvp("transformers", ["transformers", "serve", flags.model, "--device=cpu", *address])

import fastapi  # noqa: E402
import transformers  # noqa: E402
import uvicorn  # noqa: E402

embeds = flags.convert == "embed"
run = transformers.pipeline("feature-extraction" if embeds else "text-classification", flags.model)
app = fastapi.FastAPI()
app.get("/health")(lambda: "ok")
app.get("/v1/models")(lambda: {"data": [{"id": flags.model}]})


def embed(body: dict):
    texts = [body["input"]] if isinstance(body["input"], str) else body["input"]
    vectors = [run(text, return_tensors=True)[0].mean(0).tolist() for text in texts]
    return {"data": [{"index": i, "embedding": vector} for i, vector in enumerate(vectors)]}


def rerank(body: dict):
    scores = run([{"text": body["query"], "text_pair": each} for each in body["documents"]])
    return {"results": [{"index": i, "relevance_score": s["score"]} for i, s in enumerate(scores)]}


app.post("/v1/embeddings" if embeds else "/v1/rerank")(embed if embeds else rerank)
uvicorn.run(app, host=flags.host, port=int(flags.port))
