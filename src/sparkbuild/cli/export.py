"""`export compose` and `export litellm`."""

from collections.abc import Iterable
from typing import Annotated, Any

from typer import Context, Option, Typer

from sparkbuild import terminal
from sparkbuild.cli.options import builds, common, servers
from sparkbuild.cli.options.command import Command
from sparkbuild.launch.options import Options
lazy from sparkbuild.export import compose as compose_file
lazy from sparkbuild.export import litellm as litellm_file
lazy from sparkbuild.launch.decision import decide
lazy from sparkbuild.recipe import consent
lazy from sparkbuild.recipe.writer import as_yaml

app = Typer()
formats = Typer()
app.add_typer(
    formats,
    name="export",
    help="Print a file for Compose or LiteLLM.",
    rich_help_panel="Serving",
    epilog="Example: sparkbuild export litellm",
)


@formats.callback()
def _note_format(context: Context) -> None:
    """As the application does for a command, so that an error names the right help."""
    context.ensure_object(list).append(context.invoked_subcommand)


def _print(document: dict[str, Any], notices: Iterable[str], as_json: bool) -> None:
    if as_json:
        terminal.result_json(document)
    else:
        terminal.result(as_yaml(document).removesuffix("\n"))
    for notice in notices:
        terminal.notice(notice)


@formats.command(epilog="Example: sparkbuild export compose -r gemma4-26b", cls=Command)
def compose(
    vllm: servers.VllmFlags = (),
    recipe: servers.Recipe = None,
    solo: servers.Solo = False,
    nodes: Annotated[
        tuple[str, ...],
        Option("--nodes", "-n", description="The node that will run it.", metavar="NODE"),
    ] = (),
    restart: Annotated[
        bool, Option("--restart", description="Start it again after a reboot.")
    ] = False,
    gpu_mem: servers.GpuMemory = None,
    max_model_len: servers.MaxModelLen = None,
    name: servers.Name = None,
    host: servers.Host = None,
    port: servers.Port = None,
    mounts: servers.Mounts = (),
    image: servers.Image = None,
    env: servers.Env = (),
    mods: servers.Mods = (),
    mods_dir: common.ModsDir = (),
    ready_timeout: servers.ReadyTimeout = Options.ready_timeout,
    ignore: servers.Ignore = (),
    trusted: common.Trust = False,
    platform: builds.OptionalPlatform = None,
    base: builds.Base = None,
    as_json: common.Json = False,
) -> None:
    """Print a Compose file that starts the container which `launch` would, on one node."""
    options = Options(
        recipe=recipe,
        solo=solo,
        nodes=nodes,
        image=image,
        platform=platform,
        base=base,
        mods=mods,
        name=name,
        env=env,
        mounts=mounts,
        restart=restart,
        ready_timeout=ready_timeout,
        ignore=ignore,
        shorthands=servers.shorthands(
            host=host, port=port, gpu_mem=gpu_mem, max_model_len=max_model_len
        ),
        vllm=vllm,
    )
    deployment = decide(options)
    consent.require(deployment.recipe, serving=True, trusted=trusted)
    exported = compose_file.export(deployment)
    notices = [
        f"The file has no value for {variable}. Export it, or put it in .env beside the file."
        for variable in exported.variables
    ]
    _print(exported.document, notices, as_json)


@formats.command(epilog="Example: sparkbuild export litellm --nodes spark-1,spark-2")
def litellm(nodes: servers.NodesToSearch = (), as_json: common.Json = False) -> None:
    """Print LiteLLM's configuration, for one endpoint in front of all running servers."""
    exported = litellm_file.export(litellm_file.running_servers(nodes))
    _print(exported.document, exported.notices, as_json)
