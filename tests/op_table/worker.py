"""A process for the ops, since importing OpInfo changes torch's settings, and a crash should cost only one test."""

import multiprocessing
import os
import pkgutil
import signal
from concurrent.futures import ProcessPoolExecutor


def _call(function, *args):
    return pkgutil.resolve_name(f"op_table.{function}")(*args)


class Worker:
    """Calls a function of this folder, named as `module:function`."""

    def __init__(self):
        self.pool = None

    def __call__(self, function, *args):
        if self.pool is None:
            self.pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
            self.pid = self.pool.submit(os.getpid).result()
        future = self.pool.submit(_call, function, *args)
        try:
            return future.result()
        except BaseException:
            if not future.done():
                os.kill(self.pid, signal.SIGKILL)
            self.close()
            raise

    def close(self):
        if self.pool:
            self.pool.shutdown()
        self.pool = None
