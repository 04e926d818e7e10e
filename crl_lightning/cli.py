"""The `crl` command: parsing and exit codes. Listing the commands does not import torch."""

import argparse
import itertools
import logging
import os
import sys
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import crl_lightning
from crl_lightning.errors import UserError, require
from crl_lightning.signals import Stopped, stopping
from crl_lightning.startup import importing

COMMANDS = {
    "pretrain": "pretrain an encoder, monitor its scores and bounds, and probe it (the default)",
    "inspect": "count and check the data, and draw the views that training would see",
    "probe": "score the frozen features of a run, of any encoder, or in an .npz file",
    "finetune": "train the whole network on all or some of the labels",
    "embed": "write the features of a run or an encoder to an .npz file",
    "predict": "write a classifier's classes for images to a CSV file",
    "export": "write a run's network as safetensors, a state dict or ONNX",
    "diagnose": "measure the bounds, certificates and health of a run, an encoder or an .npz file",
    "report": "write a run's report, finished or not, or compare several runs",
    "doctor": "check that this machine's devices train together as one would",
    "workspace": "publish the dashboard to a W&B project",
}
HELP = "\n".join(
    [
        "usage: crl [COMMAND] [--help] [OPTIONS]\n\ncommands:",
        *(f"  {name:<11}{text}" for name, text in COMMANDS.items()),
        "\nexamples:",
        "  crl inspect --data photos/",
        "  crl pretrain --data photos/ --labeled labeled/ --out runs/a",
        "  crl probe runs/a --data labeled/ --out runs/a-probe",
        "  crl probe --encoder timm:resnet18.a1_in1k --data labeled/",
        "  crl finetune runs/a --data labeled/ --out runs/a-tuned",
        "  crl finetune runs/a --data labeled/ --unlabeled photos/ --out runs/a-joint",
        "  crl embed runs/a --data photos/ --out photos.npz",
        "  crl export runs/a --out encoder.safetensors",
        "  crl diagnose --embeddings any.npz --temperature 0.5 --out bounds",
        "  crl report runs/a runs/b --out compare.html",
    ]
)
_INSPECT = (
    "Count and check pretraining data, and draw its views. The flags are pretrain's, but "
    "--out is an .html file (by default inspect.html), a folder for one, or a .png of the views."
)


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command and return its exit status: 2 for a mistake that the user can fix."""
    arguments = list(sys.argv[1:] if argv is None else argv)
    if arguments in (["--help"], ["-h"], ["--version"]):
        print(crl_lightning.__version__ if arguments == ["--version"] else HELP)
        return 0
    command = arguments.pop(0) if arguments and not arguments[0].startswith("-") else "pretrain"
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())  # class paths may name the user's own files
    # torch warns on import of its compiler that a CPU has no CUDA runtime.
    logging.getLogger("torch.utils.cpp_extension").setLevel(logging.ERROR)
    try:
        require(command in COMMANDS, f"Unknown command {command}. Use {', '.join(COMMANDS)}.")
        with stopping():
            with importing(for_good=True):
                function, keywords = getattr(crl_lightning, command), _parse(command, arguments)
            result = function(**keywords)
    except (UserError, OSError) as error:
        # An error from a loader's worker arrives with the worker's traceback before it.
        message = str(error).rpartition(f"{type(error).__name__}: ")[2].strip()
        print(f"crl: {message}", file=sys.stderr)
        return 1 if isinstance(error, ChildProcessError) else 2
    except Stopped as stop:
        return 128 + stop.number
    except KeyboardInterrupt:
        return 130
    return 1 if command == "doctor" and not result.passed else 0


def _parse(command: str, arguments: list[str]) -> dict[str, Any]:
    """Return the flags that were given, as keywords for the command's function."""
    from crl_lightning.config import parsing, settings
    from crl_lightning.methods import method_class

    owner = "pretrain" if command == "inspect" else command  # whose flags it takes
    schema = getattr(crl_lightning, f"{owner.title()}Config", None)
    if schema is None:  # the function's own arguments are its flags
        parser = parsing.function_parser(getattr(crl_lightning, command), prog=f"crl {command}")
        with parsing.reporting_mistakes():
            return parser.parse_args(_switched_on(arguments, parser), defaults=False).as_dict()
    arguments = [
        word.replace("--method", "--method.name", 1)
        if word.partition("=")[0] == "--method"
        else word
        for word in arguments
    ]
    if "--pixel_range" in arguments:  # the parser takes a pair only as one word
        start = arguments.index("--pixel_range") + 1
        if len(pair := arguments[start : start + 2]) == 2 and not pair[0].startswith("["):
            arguments[start : start + 2] = [f"[{','.join(pair)}]"]
    # Which --method.* flags exist depends on the method, so that is read first.
    early = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    for name in ("--config", "--out", "--init_from"):
        early.add_argument(name)
    early.add_argument("--method.name", dest="method")
    with parsing.reporting_mistakes():
        known, others = early.parse_known_args(arguments)
        given = {name: value for name, value in vars(known).items() if value is not None}
        given = settings.merge(settings.read_settings(given.pop("config", None)), given)
        if command == "finetune" and arguments and not arguments[0].startswith("-"):
            given["run"] = arguments[0]
        has_options = any(word.startswith("--method.") for word in others)
        named = parsing.method_name(given) or (_stored_method(given) if has_options else None)
        method = method_class(named or parsing.DEFAULT_METHOD)
        about = schema.__doc__.splitlines()[0] if owner == command else _INSPECT
        parser = parsing.build_parser(schema, method, prog=f"crl {command}", description=about)
        recipes = ", ".join(settings.recipe_names())
        parser.add_argument("--config", help=f"A YAML file, or a recipe for pretrain: {recipes}.")
        return parser.parse_args(_switched_on(arguments, parser), defaults=False).as_dict()


def _stored_method(given: dict[str, Any]) -> str | None:
    """Return the name of the method of the run that a command resumes or starts from."""
    for key in (key for key in ("out", "init_from", "run") if given.get(key)):
        with suppress(UserError):  # the command itself will say what is wrong
            source = crl_lightning.Run(str(given[key])).source()
            method = source.pretraining.config.method if key == "init_from" else source.method
            return method["name"]
    return None


def _switched_on(arguments: list[str], parser: argparse.ArgumentParser) -> list[str]:
    """Return the arguments with `=true` after each boolean flag that has no value."""
    from crl_lightning._compat import boolean_flags

    switches = boolean_flags(parser)
    return [
        f"{word}=true" if word in switches and following.startswith("-") else word
        for word, following in itertools.pairwise([*arguments, "-"])
    ]
