"""The command as a whole process: what Ctrl-C does at each moment, and how the process ends.

While the package loads there is nothing to save, so Ctrl-C ends the process at once. While a
command runs, it raises `KeyboardInterrupt`, which a search catches to return its best so far.
"""

import gc
import os
import signal
import sys
import threading
from collections.abc import Callable

_SECONDS_BEFORE_A_RETRY = 0.05


def run_as_the_process(interrupted_status: int) -> None:
    """Run the command in `sys.argv`, and exit."""
    interrupted = threading.Event()

    def interrupt(*_: object) -> None:
        interrupted.set()
        raise KeyboardInterrupt

    _on_ctrl_c(lambda *_: os._exit(interrupted_status))
    gc.disable()  # all that is imported stays, so there is no garbage to look for
    is_unset = "OPENBLAS_NUM_THREADS" not in os.environ
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # its idle threads would take the cores
    from shardplan.cli.app import application, run

    app = application(sys.argv[1:])
    if is_unset:  # numpy has read it, and a program that is launched from here needn't
        del os.environ["OPENBLAS_NUM_THREADS"]
    gc.freeze()
    gc.enable()
    sys.unraisablehook = _retry_a_lost_interrupt
    status = 0
    try:
        _on_ctrl_c(interrupt)
        run(app, None)
    except SystemExit as ending:
        status = int(ending.code or 0)
    except BaseException:
        # A library that is interrupted as it loads may raise some other error instead.
        if not interrupted.is_set():
            raise
        status = interrupted_status
    finally:
        _on_ctrl_c(signal.SIG_IGN)
    if threading.active_count() > 1:  # a solver's step may take long
        sys.stdout.flush()
        os._exit(status)
    gc.freeze()  # or else Python would look through all the tables for garbage as it ends
    sys.exit(status)


def _on_ctrl_c(handler: Callable[..., None] | signal.Handlers) -> None:
    """A shell tells a job in the background to ignore Ctrl-C, and that stays so."""
    if signal.getsignal(signal.SIGINT) != signal.SIG_IGN:
        signal.signal(signal.SIGINT, handler)


def _retry_a_lost_interrupt(lost: "sys.UnraisableHookArgs") -> None:
    """Python prints an exception that is raised in a finaliser or a C callback, and goes on."""
    if lost.exc_type is KeyboardInterrupt:
        threading.Timer(_SECONDS_BEFORE_A_RETRY, signal.raise_signal, [signal.SIGINT]).start()
    else:
        sys.__unraisablehook__(lost)
