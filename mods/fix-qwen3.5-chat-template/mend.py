import importlib.util
import sys
from pathlib import Path

PARSED = 'function["arguments"] = json.loads(content)\n'
MENDED = """\
function["arguments"] = json.loads(content)
                    if isinstance(inner := function["arguments"], str) and inner.startswith("{"):
                        function["arguments"] = json.loads(inner)
                    if not isinstance(function["arguments"], dict):
                        function["arguments"] = {}
"""

vllm = importlib.util.find_spec("vllm")
if not (vllm and vllm.origin):
    sys.exit("error: vLLM is not installed")
files = [path for path in Path(vllm.origin).parent.rglob("chat_*.py") if PARSED in path.read_text()]
for file in files:
    file.write_text(file.read_text().replace(PARSED, MENDED))
if not files:
    print("notice: this vLLM does not pass a tool's arguments on unchecked, so nothing is changed")
