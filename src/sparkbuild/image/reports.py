"""What verification found, and remembering that an image passed."""

import hashlib
import json
from pathlib import Path

from pydantic import JsonValue, ValidationError

from sparkbuild import paths
from sparkbuild.errors import VerificationError
from sparkbuild.image.plan import Plan, fingerprint
from sparkbuild.inside.verify import EXPECTED
from sparkbuild.recipe.model import Strict


class Check(Strict):
    name: str
    passed: bool
    summary: str
    facts: dict[str, JsonValue] = {}


class Report(Strict):
    image_id: str
    checks: list[Check]

    @property
    def passed(self) -> bool:
        return all(check.passed for check in self.checks)


def check_files(plan: Plan) -> dict[str, bytes]:
    """The checks come from here and not from the image, so that a mod cannot weaken them."""
    sources = (
        path for path in paths.PACKAGE.glob("inside/**/*") if path.suffix in (".py", ".c", ".cu")
    )
    files = {f"/sparkbuild/{p.relative_to(paths.PACKAGE)}": p.read_bytes() for p in sources}
    records = {name: hashlib.sha256(content).hexdigest() for name, content in plan.records.items()}
    expected = {"architecture": plan.architecture, "records": records}
    return files | {str(EXPECTED): json.dumps(expected).encode()}


def _folder() -> Path:
    return paths.cache() / "verified"


def _report_path(plan: Plan, image_id: str) -> Path:
    return _folder() / f"{fingerprint(check_files(plan) | {'image': image_id.encode()})}.json"


def remembered(plan: Plan, image_id: str) -> Report | None:
    """The report, if this very image has passed these very checks."""
    try:
        return Report.model_validate_json(_report_path(plan, image_id).read_bytes())
    except (FileNotFoundError, ValidationError):
        return None


def remember(plan: Plan, report: Report) -> None:
    path = _report_path(plan, report.image_id)
    if not report.passed:
        path.unlink(missing_ok=True)
        return
    with paths.replacing(path) as partial:
        partial.write_text(report.model_dump_json())


def refuse_failures(report: Report, image: str) -> None:
    if failed := [check.name for check in report.checks if not check.passed]:
        remedy = "If a mod changed what a check names, fix it; pin versions under build.packages."
        if failed == ["gpu"]:
            remedy = (
                "vLLM will use its stock kernels on this GPU. Please report the output of --json."
            )
        raise VerificationError(f"{image} failed verification: {', '.join(failed)}", remedy)
