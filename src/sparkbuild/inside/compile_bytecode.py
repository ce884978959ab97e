"""Compile the installed modules now: a server that runs as any uid cannot save bytecode itself.

The wheels' lists of names are written here too, as each start would also work those out again.
"""

import compileall
import os
import re
from concurrent.futures import ProcessPoolExecutor
from functools import partial

from sparkbuild.formats.layout import SITE
from sparkbuild.inside import top_levels

# Tests, tools, and big collections from which a server imports a handful of files at most.
RARELY_IMPORTED = re.compile(
    r"/(tests?|3rdparty|examples|samples|numba|tilelang)/|/torch/testing/_internal/|/cudnn/\w+/"
    r"|-packages/(pip|anthropic|tokenspeed\w*|sentry_sdk|dns|z3|supervisor|fastapi_cloud_cli)/"
    r"|/sympy/(physics|parsing|combinatorics|stats|vector)/"
    r"|/transformers/models/(?!auto/)\w+/(?!__init__)"
    r"|/vllm/(models/\w+|model_executor/models|third_party/\w+|vllm_flash_attn/cute)/"
    r"|/openai/resources/|/pygments/lexers/"
    r"|/flashinfer/(data|experimental|moe_ep|prims_ts|(attention|cute_dsl)/\w+)/"
    r"|/flashinfer/fused_moe/(?!cute_dsl/)\w+/"
)
# Several layers do this at once, beside a compiler that may have most of the memory.
MOST_WORKERS = 4

if __name__ == "__main__":
    top_levels.declare_all(SITE)
    files = [str(path) for path in SITE.rglob("*.py") if not RARELY_IMPORTED.search(str(path))]
    workers = min(MOST_WORKERS, len(os.sched_getaffinity(0)))
    with ProcessPoolExecutor(workers) as pool:
        # Wheels hold templates that are not valid Python, so failures are not errors.
        list(pool.map(partial(compileall.compile_file, quiet=2), files, chunksize=32))
