"""A real FTP server on loopback, which notes its commands and misbehaves on cue."""

import logging
import threading
from contextlib import contextmanager
from types import SimpleNamespace

from pyftpdlib.authorizers import DummyAuthorizer
from pyftpdlib.handlers import FTPHandler
from pyftpdlib.ioloop import IOLoop
from pyftpdlib.servers import FTPServer


@contextmanager
def serving(folder, password="open"):
    """`fault` goes from a command's line to None, a reply, "stall" or "reset"."""
    own = SimpleNamespace(folder=folder, commands=[], fault=lambda line: None)

    class Handler(FTPHandler):
        authorizer = DummyAuthorizer()
        auth_failed_timeout = 0.001

        def pre_process_command(self, line, command, argument):
            own.commands.append(line)
            if (fault := own.fault(line)) is None:
                super().pre_process_command(line, command, argument)
            elif fault == "reset":
                self.close()
            elif fault != "stall":
                self.respond(fault)

    def serve():
        while not stop.is_set():
            server.ioloop.loop(0.01, blocking=False)
        server.close_all()

    logging.getLogger("pyftpdlib").setLevel(logging.CRITICAL)
    Handler.authorizer.add_user("me", password, str(folder))
    server, stop = FTPServer(("127.0.0.1", 0), Handler, IOLoop()), threading.Event()
    own.url = f"ftp://me:{password}@127.0.0.1:{server.address[1]}"
    thread = threading.Thread(target=serve)
    thread.start()
    try:
        yield own
    finally:
        stop.set()
        thread.join()
