"""Worker processes, started as an operator would."""

import os
import subprocess
import sys
from pathlib import Path

from tests.servers import until


class Fleet:
    def __init__(self, store, cluster, folder, app="tests.backends.cluster.app:worker"):
        self.store, self.cluster, self.folder, self.app = store, cluster, folder, app
        self.workers = {}

    def add(self, count, *flags):
        command = [sys.executable, "-m", "subflows", "worker", "--cluster", self.cluster, "--linger", "0.2", *flags]
        command += ["--app", self.app] if self.app else []
        added = []
        for _ in range(count):
            path = self.folder / f"worker-{len(self.workers)}.log"
            with open(path, "w") as log:
                environment = os.environ | {"SUBFLOWS_STORE": self.store}
                added.append(subprocess.Popen(command, cwd=Path(__file__).parents[3], env=environment, stderr=log))
            self.workers[added[-1]] = path
        for worker in added:
            until(lambda worker=worker: "ready" in self.log(worker) or worker.poll() is not None, "a worker")
            assert worker.poll() is None, self.log(worker)
        return added

    def log(self, *workers):
        return "".join(self.workers[worker].read_text() for worker in workers or self.workers)

    def close(self):
        for worker in self.workers:
            worker.kill()
            worker.wait()
