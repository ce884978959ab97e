"""What verification found, and remembering that an image passed."""

from pathlib import Path

from pydantic import JsonValue, ValidationError

from sparkbuild import paths
from sparkbuild.errors import VerificationError
from sparkbuild.formats.checks import EXPECTED
from sparkbuild.image import own_code
from sparkbuild.image.contents import Contents
from sparkbuild.image.plan import fingerprint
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

    def as_json(self) -> dict[str, object]:
        return {"passed": self.passed, **self.model_dump()}


def check_files(contents: Contents) -> dict[str, bytes]:
    """The checks come from here and not from the image, so that a mod cannot weaken them."""
    sources = [*paths.PACKAGE.glob("inside/**/*"), *paths.PACKAGE.glob("formats/*")]
    files = {
        f"{own_code.FOLDER}/{path.relative_to(paths.PACKAGE)}": path.read_bytes()
        for path in sources
        if path.suffix in (".py", ".c", ".cu")
    }
    return files | {str(EXPECTED): contents.model_dump_json().encode()}


def _folder() -> Path:
    return paths.cache() / "verified"


def _report_path(contents: Contents, image_id: str) -> Path:
    return _folder() / f"{fingerprint(check_files(contents) | {'image': image_id.encode()})}.json"


def remembered(contents: Contents, image_id: str) -> Report | None:
    """The report, if this very image has passed these very checks."""
    try:
        return Report.model_validate_json(_report_path(contents, image_id).read_bytes())
    except FileNotFoundError, ValidationError:
        return None


def remember(contents: Contents, report: Report) -> None:
    path = _report_path(contents, report.image_id)
    if not report.passed:
        path.unlink(missing_ok=True)
        return
    paths.write(path, report.model_dump_json())


def refuse_failures(report: Report, image: str) -> None:
    failed = {check.name: check.summary for check in report.checks if not check.passed}
    if not failed:
        return
    remedy = "If a mod changed what a check names, fix it; pin versions under build.packages."
    if set(failed) <= {"gpu", "gpu-tiles"}:
        remedy = "vLLM will use its stock kernels on this GPU. Please report the output of --json."
    found = "".join(f"\n  {name}: {summary}" for name, summary in failed.items())
    raise VerificationError(f"{image} failed verification: {', '.join(failed)}{found}", remedy)
