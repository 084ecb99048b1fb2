"""The flags that name users' own code, and the objects that Python passes in their place.

Nothing is imported here: a user's module imports torch, which must wait for the process's set-up.
"""

from dataclasses import replace

from megatron_lite.arguments.flag import Flag, Flags
from megatron_lite.arguments.values import IMPORT_NAME, Text
from megatron_lite.config import Extensions
from megatron_lite.errors import ConfigError
from megatron_lite.user_code import Extension, is_import_name

USER_CODE = (
    Flag("--spec", Text("MODULE:NAME"),
         "your function that returns a layer's own attention or MLP block", nargs="+"),
    Flag("--loss", IMPORT_NAME, "your Loss, or function of the logits and labels", ours=True),
    Flag("--hooks", Text("MODULE:CLASS"), "your own TrainingHooks", nargs="+", ours=True),
)  # fmt: skip

_TRAINING_DATA = ("--mock-data", "--data-path", "--data-args-path", "--train-data-path")


def extensions_from_flags(flags: Flags, passed: Extensions) -> Extensions:
    """Those that the flags name, and those `passed` from Python. An optimizer becomes `user`."""
    names = {
        "spec": _spec_name(flags),
        "loss": flags.loss,
        "optimizer": flags.optimizer if is_import_name(flags.optimizer) else None,
    }
    for kind, extension in passed.given.items():
        if both := flags.present(*(_TRAINING_DATA if kind == "train_data" else [f"--{kind}"])):
            raise ConfigError(f"{both[0]} and {extension.source} cannot go together; keep one.")
    named = {kind: Extension(f"--{kind}", name) for kind, name in names.items() if name}
    extensions = replace(passed, **named)
    if extensions.optimizer:
        flags.values["optimizer"] = "user"
        unused = flags.present("--exp-avg-dtype", "--exp-avg-sq-dtype")
        flags.notes += [f"{name} has no effect with an optimizer of your own" for name in unused]
    if extensions.loss and flags.recipe.sequences_per_sample > 1:
        raise ConfigError(
            f"--loss cannot go with {flags.recipe.title}, whose loss is a function of whole pairs; "
            "choose that with --dpo-loss."
        )
    return extensions


def _spec_name(flags: Flags) -> str | None:
    """Megatron gives the module and the name as two words."""
    if not flags.spec:
        return None
    name = ":".join(flags.spec)
    if name == "local" or name.startswith("megatron."):
        raise ConfigError(
            f"{flags.as_typed('--spec')} is not supported: Megatron's own layer specs describe "
            "Megatron's modules. Leave it out, or name a spec of your own (docs/extending.md)."
        )
    if not is_import_name(name):
        raise ConfigError(
            f"{flags.as_typed('--spec')} names no function; for `spec` in my_blocks.py, give "
            "my_blocks:spec, my_blocks.py:spec or `my_blocks spec`."
        )
    return name
