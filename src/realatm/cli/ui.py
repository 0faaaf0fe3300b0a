"""The handler of ``realatm ui``."""

import webbrowser
from argparse import Namespace
from threading import Thread

from realatm.cli.restoration import parse_reading_options
from realatm.errors import InputError, require_extra
from realatm.media.pipes import is_pipe
from realatm.media.sources import find_sources
from realatm.pipeline.restore import RestorationJob
from realatm.restoration.inference import select_device
from realatm.restoration.modelfile import load_generator
from realatm.runtime import keep_freed_memory


def run_ui_command(arguments: Namespace) -> None:
    """Serve the web page on the loopback interface until a termination signal arrives."""
    require_extra("flask", "ui")
    from realatm.ui.options import JobOptions
    from realatm.ui.server import create_ui_server

    if arguments.input and is_pipe(arguments.input):
        raise InputError(f"{arguments.input} is a pipe, which does not support seeking; save it to a file first")
    sources = find_sources(arguments.input) if arguments.input else []
    # The page cannot correct an invalid --device or --model, so validate them before serving.
    select_device(arguments.device)
    if arguments.model:
        load_generator(arguments.model, arguments.network)

    restoration = RestorationJob(arguments.model, arguments.device, network=arguments.network)
    selection = parse_reading_options(arguments)
    default_options = JobOptions(restoration, selection, keep_location=arguments.keep_location)
    keep_freed_memory()
    with create_ui_server(sources, default_options, arguments.port) as (server, url):
        print(f"The page is at {url}\nCtrl-C stops it, and removes any result that you have not saved.", flush=True)
        if not arguments.no_browser:
            Thread(target=webbrowser.open, args=[url], daemon=True).start()  # blocks with some browsers
        server.serve_forever()
