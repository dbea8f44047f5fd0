"""Entry point of the `kpatch` command and of `python -m kpatch`."""

import gc


def run() -> None:
    # Modules and syntax trees are many long-lived objects, so garbage collection only costs time.
    gc.set_threshold(1_000_000)
    from kpatch.cli.main import run_as_program

    try:
        run_as_program()
    finally:
        gc.freeze()  # Otherwise the interpreter scans all objects at exit.


if __name__ == "__main__":
    run()
