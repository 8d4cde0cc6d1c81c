"""`tagloom serve`: run the HTTP service."""

from typing import Annotated

import typer

from tagloom.cli.options import ModelOption
from tagloom.cli.terminal import show_progress


def run_service(
    model: ModelOption = None,
    host: Annotated[
        str | None, typer.Option(metavar="H", help="The address to listen on. Default: TAGLOOM_HOST, else 127.0.0.1.")
    ] = None,
    port: Annotated[
        int | None, typer.Option(metavar="P", min=0, max=65535, help="Default: TAGLOOM_PORT, else 8000.")
    ] = None,
) -> None:
    """Run the service and its web page.

    Any address but loopback needs TAGLOOM_API_KEY. docs/operations.md lists the other settings.
    """
    from tagloom.api.server import open_listener, run_server
    from tagloom.api.service import Service
    from tagloom.settings import ServiceSettings

    settings = ServiceSettings.from_environment(model=model, host=host, port=port)
    with open_listener(settings) as listener:
        with show_progress() as progress:
            service = Service(settings, progress)
        run_server(service, listener)
