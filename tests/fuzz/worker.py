"""Trials in a process of their own, since the runtime can abort or hang."""

import gc
import multiprocessing
import os
import pickle
import tempfile

from ptec.runtime.log import cause
from tests.fuzz.trial import Verdict, trial

_PATIENCE = 300  # Seconds.
_LIFETIME = 300  # Trials. PyTorch's caches grow with every export.


def _serve(connection, parents_end, log):
    parents_end.close()
    os.dup2(log.fileno(), 2)
    gc.set_threshold(50_000)  # Tracing makes many small objects, and few are garbage before it ends.
    while request := connection.recv_bytes():
        connection.send(trial(pickle.loads(request)))


class Worker:
    def __init__(self, log):
        self._log, self._process, self._trials = log, None, 0

    def _start(self):
        context = multiprocessing.get_context("fork")
        self._connection, other = context.Pipe()
        self._process = context.Process(target=_serve, args=(other, self._connection, self._log), daemon=True)
        self._process.start()
        other.close()

    def _stop(self):
        self._process.kill()
        self._process.join()
        self._connection.close()
        self._process = None

    def _last_words(self):
        self._log.seek(0)
        return cause(self._log.read())

    def judge(self, graph):
        if not self._process:
            self._start()
        self._log.truncate(0)
        self._trials += 1
        # Plain pickle, since multiprocessing would move each tensor to shared memory.
        self._connection.send_bytes(pickle.dumps(graph))
        try:
            verdict = self._connection.recv() if self._connection.poll(_PATIENCE) else None
        except EOFError:
            self._stop()
            return Verdict("kill the process", self._last_words())
        if verdict is None or self._trials % _LIFETIME == 0:
            self._stop()
        if verdict and verdict.outcome.startswith(("fail to run", "raise")):
            verdict.detail += f"\n{self._last_words()}"
        return verdict or Verdict("hang")


def log_file():
    return tempfile.TemporaryFile("a+", errors="replace")
