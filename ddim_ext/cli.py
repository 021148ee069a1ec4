"""The `ddim-ext` command: arguments in, messages out."""

import atexit
import gc
import json
import os
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from importlib import import_module
from typing import Any

import tyro

import ddim_ext
from ddim_ext import options

# Each command is a module of `ddim_ext.commands`, and the one function there that `options.job` wraps.
COMMANDS: dict[str, Callable[..., options.Options]] = {
    "sample": options.SampleOptions,
    "calibrate": options.CalibrateOptions,
    "edit": options.EditOptions,
    "invert": options.InvertOptions,
    "interpolate": options.InterpolateOptions,
    "evaluate": options.EvaluateOptions,
    "likelihood": options.LikelihoodOptions,
    "sweep": options.SweepOptions,
    "train": options.TrainOptions,
    "distill": options.DistillOptions,
    "export": options.ExportOptions,
    "push": options.PushOptions,
    "doctor": options.DoctorOptions,
}


@contextmanager
def _output_to_stderr() -> Iterator[None]:
    """Standard output is for the result alone, and libraries print there, some of them from C++."""
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        sys.stdout.flush()
        os.dup2(saved, 1)
        os.close(saved)


def load_job(name: str) -> Any:
    """Imports make millions of lasting objects, and searching those for garbage would be a third of start-up."""
    if "torch" not in sys.modules:
        gc.disable()
        import_module(f"ddim_ext.commands.{name}")
        gc.freeze()
        atexit.register(gc.unfreeze)  # or Triton's bindings report what is frozen as leaks
        gc.enable()
    module = vars(import_module(f"ddim_ext.commands.{name}"))
    return next(each for each in module.values() if getattr(each, "__wrapped__", None) is COMMANDS[name])


def main(arguments: Sequence[str] | None = None) -> None:
    arguments = list(sys.argv[1:] if arguments is None else arguments)
    if arguments == ["--version"]:
        print(ddim_ext.__version__)
        return
    as_json = "--json" in arguments
    chosen = tyro.extras.subcommand_cli_from_dict(
        COMMANDS,
        prog="ddim-ext",
        description=f"{ddim_ext.__doc__} With --json, a command prints its result as one JSON object.",
        args=[argument for argument in arguments if argument != "--json"],
        use_underscores=True,
    )
    name = next(name for name, declared in COMMANDS.items() if type(chosen) is declared)
    warnings.filterwarnings("ignore", module="huggingface_hub")  # about how diffusers calls it
    try:
        chosen.check()
        with _output_to_stderr():
            result = load_job(name)(**vars(chosen))
    except (ValueError, OSError, MemoryError) as error:
        if os.environ.get("DDIM_EXT_TRACEBACK"):
            raise
        sys.exit(f"ddim-ext: error: {' '.join(str(error).split())}")
    except KeyboardInterrupt:
        print("ddim-ext: stopped; finished work is kept, and the same command goes on from it", file=sys.stderr)
        sys.exit(130)
    if os.environ.get("RANK", "0") == "0":
        print(json.dumps(asdict(result), default=str) if as_json else result)
