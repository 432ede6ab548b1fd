"""The program that each rank of `flow.launch` runs."""

from __future__ import annotations

import os
import sys
import threading
import time
from pathlib import Path

from braidflow._tensor.comm import health, world
from braidflow._tools.launcher.parcels import Parcels

FLAG = "_BRAIDFLOW_LAUNCHED"


def _main(parcels: Parcels, deadline: float) -> None:
    os.environ[FLAG] = "1"
    rank, process = world.get_rank(), os.getpid()

    def say_where() -> None:
        while (left := deadline - time.time()) > 0:
            time.sleep(min(left, 60))
        frame = sys._current_frames().get(threading.main_thread().ident or 0)
        parcels.write_position(rank, health.describe(frame))

    threading.Thread(target=say_where, name="braidflow-deadline", daemon=True).start()
    try:
        fn, args, kwargs = parcels.read_call()
        parcels.write_result(rank, fn(*args, **kwargs))
    except Exception as error:
        if os.getpid() == process:  # A child that the function forked is no rank.
            parcels.write_error(rank, error)
        raise


if __name__ == "__main__":
    _main(Parcels(Path(sys.argv[1])), float(sys.argv[2]))
