"""`doctor`."""

from dataclasses import asdict

from typer import Typer

from sparkbuild import terminal
from sparkbuild.cli.options import builds, common, servers
from sparkbuild.launch.options import Options
lazy from sparkbuild.image.options import BuildOptions
lazy from sparkbuild.launch import checks, preparation
lazy from sparkbuild.launch.decision import decide
lazy from sparkbuild.launch.rehearsal import before_launch

app = Typer()


@app.command(
    rich_help_panel="Serving",
    epilog="Example: sparkbuild doctor -r qwen35-122b-2x --nodes spark-1,spark-2",
)
def doctor(
    vllm: servers.VllmFlags = (),
    recipe: servers.Recipe = None,
    solo: servers.Solo = False,
    nodes: servers.Nodes = (),
    tp: servers.TensorParallel = None,
    gpu_mem: servers.GpuMemory = None,
    max_model_len: servers.MaxModelLen = None,
    name: servers.Name = None,
    host: servers.Host = None,
    port: servers.Port = None,
    master_port: servers.MasterPort = None,
    mounts: servers.Mounts = (),
    image: servers.Image = None,
    eth_if: servers.EthInterface = None,
    ib_if: servers.RoceDevices = None,
    platform: builds.OptionalPlatform = None,
    base: builds.Base = None,
    as_json: common.Json = False,
) -> None:
    """Run a launch's checks on every node, and give the fix for each that fails."""
    shorthands = servers.shorthands(
        host=host,
        port=port,
        master_port=master_port,
        tp=tp,
        gpu_mem=gpu_mem,
        max_model_len=max_model_len,
    )
    options = Options(
        recipe=recipe,
        solo=solo,
        nodes=nodes,
        image=image,
        platform=platform,
        base=base,
        name=name,
        mounts=mounts,
        eth_if=eth_if,
        ib_if=ib_if,
        shorthands=shorthands,
        vllm=vllm,
    )
    deployment = before_launch.as_remembered(decide(options))
    with preparation.nodes_of(deployment) as connected:
        survey = preparation.survey_before_work(deployment, connected, BuildOptions())
        findings = checks.examine(deployment, survey)
    if as_json:
        good = all(finding.result != "failed" for finding in findings)
        terminal.result_json({"ok": good, "checks": [asdict(finding) for finding in findings]})
    else:
        rows = []
        for finding in findings:
            result = finding.result.replace("failed", "FAILED")
            found = f"{finding.found}\nFix: {finding.fix}" if finding.fix else finding.found
            rows.append([finding.host, finding.check, result, found.strip()])
        terminal.table(["Node", "Check", "Result", "Found"], rows)
    checks.refuse_failures(findings, listed=True)
