import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from tpugraphs.base.children import Child, ChildError


class SlowToClose:
    """Python's own buffered streams raise if a second thread closes them meanwhile."""

    def __init__(self, stream):
        self.stream, self.closers, self.most = stream, 0, 0

    def close(self):
        self.closers += 1
        self.most = max(self.most, self.closers)
        time.sleep(0.05)
        self.stream.close()
        self.closers -= 1


def test_threads_that_close_one_child_take_turns():
    child = Child()
    child._log = log = SlowToClose(child._log)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(Child.close, [child] * 4))
    assert (log.most, child.is_alive) == (1, False)


def test_a_child_that_ends_by_itself_takes_its_processes_along():
    child = Child()
    started = child.call(lambda: b"%d" % subprocess.Popen(["sleep", "60"]).pid)
    grandchild = psutil.Process(int(started))
    with pytest.raises(ChildError, match="exit status 3"):
        child.call(sys.exit, 3)
    _, alive = psutil.wait_procs([grandchild], timeout=0.5)
    assert [process for process in alive if process.status() != "zombie"] == []
