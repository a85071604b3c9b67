"""`perdure serve`: the inspector page, the JSON API and AG-UI."""

import asyncio
import ipaddress
import os
import secrets
from contextlib import AsyncExitStack
from typing import Annotated, Any

import typer

from perdure.agent.definitions.app import App
from perdure.cli import options
from perdure.cli.apps import AppOptions, takes_app
from perdure.cli.opening import open_checked
from perdure.cli.running import USAGE, execute, fail
from perdure.cli.text import note, say
from perdure.control.client import connect
from perdure.core.errors import InvalidValue
from perdure.core.extras import require
from perdure.harness import Harness
from perdure.serve import create_app
from perdure.storage.errors import StoreLocked
from perdure.storage.stores import is_url, public_name

_EVERY_ADDRESS = ("0.0.0.0", "::")

Port = Annotated[int, typer.Option("--port", min=0, max=65535, metavar="N", help="The port. 0 picks a free one.")]
Host = Annotated[str, typer.Option("--host", metavar="ADDRESS", help="The address to listen on.")]
AllowedHosts = Annotated[
    list[str] | None, typer.Option("--allow-host", metavar="NAME", help="Another name that clients reach it by.")
]
AllowedOrigins = Annotated[
    list[str] | None,
    typer.Option("--allow-origin", metavar="URL", help="A site whose pages may call it, as in http://localhost:5173."),
]


def register(app: typer.Typer) -> None:
    app.command("serve")(serve)


@takes_app
def serve(
    *,
    port: Port = 8750,
    host: Host = "127.0.0.1",
    allow_host: AllowedHosts = None,
    allow_origin: AllowedOrigins = None,
    store: options.Store = None,
    chosen: AppOptions,
) -> None:
    """Serve the inspector page, a JSON API and AG-UI.

    With --app or --model it runs that assistant. Without them it works beside whichever application writes the
    store. The API needs the token in PERDURE_TOKEN, or else the one in the link that is printed.
    """
    require("serve")
    from perdure.serve import guards
    from perdure.serve.listening import listen, serving

    preset = os.environ.get("PERDURE_TOKEN", "").strip()
    name = "localhost" if host in _EVERY_ADDRESS else f"[{host}]" if ":" in host else host
    try:
        token = guards.checked_token(preset or secrets.token_urlsafe(32))
        hosts = [guards.checked_host(allowed) for allowed in (name, *(allow_host or ()))]
        origins = [guards.checked_origin(allowed) for allowed in allow_origin or ()]
    except InvalidValue as error:
        fail(str(error), USAGE)
    loaded = None if chosen == AppOptions() else chosen.load()
    target = options.store_name(store)

    async def work() -> None:
        async with AsyncExitStack() as stack:
            # The port comes first, so that a server which can't have it starts no work.
            listener = stack.enter_context(listen(host, port))
            writing = await stack.enter_async_context(AsyncExitStack())
            harness = await _become_writer(writing, target, loaded, chosen) if loaded else None
            aside = await _prepare_to_work_beside(target) if harness is None else None
            application = create_app(harness or target, token=token, allowed_hosts=hosts, allowed_origins=origins)
            endings: list[asyncio.Future[Any]] = [await stack.enter_async_context(serving(application, listener))]
            # Ahead of the server, which is slow to stop: the signal may also have killed the programs of running tools.
            stack.push_async_exit(writing)
            # A token from the environment stays out of the output, which may be a log.
            link = f"http://{name}:{listener.getsockname()[1]}/"
            say(f"Open {link} and give it PERDURE_TOKEN." if preset else f"Open {link}#token={token}")
            if aside:
                note(aside)
            if not ipaddress.ip_address(listener.getsockname()[0]).is_loopback:
                note("Traffic is not encrypted. Beyond this machine, put a TLS proxy in front.", "yellow")
            if harness is not None:
                endings.append(harness._core.stopped)
            await asyncio.wait(endings, return_when=asyncio.FIRST_COMPLETED)
            if harness is not None:
                harness._core.check_usable()

    execute(work(), interrupted="Stopped. Unfinished work goes on when the store is next opened." if loaded else None)


async def _become_writer(stack: AsyncExitStack, store: str, app: App, chosen: AppOptions) -> Harness | None:
    """PERDURE_MODEL is often set for good, so the built-in assistant gives way to a writer that is there."""
    try:
        harness = await stack.enter_async_context(open_checked(store, app, chosen))
    except StoreLocked as error:
        if chosen.app:
            owner = str(error).partition(". ")[0]
            fail(f"{owner}. Stop it, or leave out --app and PERDURE_APP to serve beside it.")
        return None
    await harness.resume()
    return harness


async def _prepare_to_work_beside(store: str) -> str:
    """Returns what the user should know of the store's writer."""
    if not is_url(store) and not os.path.exists(os.path.expanduser(store)):
        async with Harness.open(store, App(), resume=False):
            return f"{store} is a new, empty store. Inputs wait until an application runs on it: see --app."
    writer = (await connect(store).status()).writer
    if writer is None:
        return f"No application is running on {public_name(store)}, so inputs wait until one does: see --app."
    return f"Working beside the application that is running on {public_name(store)}."
