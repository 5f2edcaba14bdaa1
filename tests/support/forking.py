"""Starts dask's commands as forks of dpoly's fork server, which saves each about two seconds of imports.

Every such process imports this module, so the module imports nothing that the fork server has not loaded.
"""

import importlib
import os
from multiprocessing.context import ForkServerProcess

from dpoly.engine.launch import start_fork_server


class ForkedDask(ForkServerProcess):
    """`dask COMMAND ARGUMENTS` in a process of its own, with the methods of `subprocess.Popen` that tests use."""

    def __init__(self, command, arguments, folder, log):
        super().__init__()
        self.command, self.arguments = command, list(map(str, arguments))
        self.folder, self.log, self.environment = folder, log, dict(os.environ)
        start_fork_server()
        self.start()

    def run(self):
        os.chdir(self.folder)
        os.environ.clear()
        os.environ.update(self.environment)
        with self.log.open("w") as log:
            os.dup2(log.fileno(), 1)
            os.dup2(log.fileno(), 2)
        importlib.import_module(f"distributed.cli.dask_{self.command}").main(self.arguments)

    def poll(self):
        return self.exitcode

    def wait(self):
        self.join()
        return self.exitcode

    def send_signal(self, number):
        os.kill(self.pid, number)
