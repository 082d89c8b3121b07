"""Where the `shardplan` command starts.

Nothing is imported before `main` runs, here or in the packages above, so that Ctrl-C is quiet
from the first moment.
"""

INTERRUPTED = 130  # what a shell reports of a program that Ctrl-C ended


def main(arguments: list[str] | None = None) -> None:
    """Run one command, and exit. With no arguments it is the process's own, and handles Ctrl-C."""
    try:
        if arguments is None:
            from shardplan.cli.process import run_as_the_process

            run_as_the_process(INTERRUPTED)
        else:
            from shardplan.cli.app import application, run

            run(application(arguments), arguments)
    except KeyboardInterrupt:
        raise SystemExit(INTERRUPTED) from None
