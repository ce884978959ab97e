"""Run the llama-benchy wheel that comes on stdin, with no network, and print its report."""

import base64
import hashlib
import importlib
import json
import os
import sys
from pathlib import Path
from pydoc_data.topics import topics
from tempfile import TemporaryDirectory

BOOK = "local"


def main(home: Path) -> None:
    job = json.load(sys.stdin)
    (home / "benchy.whl").write_bytes(base64.b64decode(job["wheel"]))
    sys.path.insert(0, str(home / "benchy.whl"))
    # It takes a book from its cache before it would download one.
    (cache := home / ".cache/llama-benchy").mkdir(parents=True)
    book = cache / f"{hashlib.md5(BOOK.encode(), usedforsecurity=False).hexdigest()}.txt"
    book.write_text(job["text"] or "\n".join(topics.values()), "utf-8")
    os.environ |= {"HOME": str(home), "HF_HUB_OFFLINE": "1", "no_proxy": "*"}
    importlib.import_module("numpy.random").seed(job["seed"])
    report, key = home / "report.json", os.environ.get("VLLM_API_KEY", "EMPTY")
    sys.argv[1:] = [*job["options"], f"--api-key={key}", f"--book-url={BOOK}"]
    sys.argv += ["--format=json", f"--save-result={report}"]
    importlib.import_module("llama_benchy.__main__").main()
    found = json.loads(report.read_bytes())
    print(f"\n{json.dumps({key: found[key] for key in ('version', 'benchmarks')})}")


if __name__ == "__main__":
    with TemporaryDirectory() as scratch:
        main(Path(scratch))
