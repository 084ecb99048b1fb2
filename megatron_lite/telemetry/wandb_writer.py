"""Writes scalars and generated text to Weights & Biases."""

import sys
import threading
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path

from megatron_lite.config import Config
from megatron_lite.data.batch_text import printable
from megatron_lite.errors import ConfigError
from megatron_lite.telemetry.output_files import explain_os_error


class WandbWriter:
    """Opens a W&B run each time the job starts. `WANDB_MODE` and W&B's other settings apply."""

    def __init__(self, config: Config) -> None:
        logging = config.logging
        try:
            import wandb
        except ImportError:
            raise ConfigError(
                "--wandb-project needs the wandb package: pip install wandb."
            ) from None
        folder = logging.wandb_save_dir or config.checkpoint.save or "."
        with explain_os_error("--wandb-save-dir", folder):
            Path(folder).mkdir(parents=True, exist_ok=True)
        try:
            self._run = wandb.init(
                project=logging.wandb_project,
                name=logging.wandb_exp_name,
                entity=logging.wandb_entity,
                dir=folder,
                config=asdict(config),
            )
        except wandb.Error as error:
            raise ConfigError(
                f"--wandb-project {logging.wandb_project} could not be opened: {error} "
                f"Set WANDB_MODE=offline to log only to files."
            ) from error

    def write(self, scalars: Mapping[str, float], iteration: int, samples: int | None) -> None:
        axis = {} if samples is None else {"consumed-samples": samples}
        self._run.log({**scalars, **axis}, step=iteration)

    def write_generations(self, texts: Sequence[tuple[str, str]], iteration: int) -> None:
        """One table, whose cells W&B shows as plain text."""
        rows = [[iteration, printable(prompt), printable(text)] for prompt, text in texts]
        table = sys.modules["wandb"].Table(columns=["iteration", "prompt", "text"], data=rows)
        self._run.log({"generation": table}, step=iteration)

    def close(self) -> None:
        self._run.finish()

    def abandon(self) -> None:
        """After a failure: cancel W&B's exit handler, which would raise or wait for its helper."""

        def tear_down() -> None:
            with suppress(BaseException):
                sys.modules["wandb"].teardown()

        thread = threading.Thread(target=tear_down, daemon=True)
        thread.start()
        thread.join(1)
