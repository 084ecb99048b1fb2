"""A hook that logs a metric, and saves or stops on request. It takes pretraining's flags.

While it runs, `touch SAVE` or `touch STOP` in the --save folder.
"""

import sys
from pathlib import Path

import megatron_lite


class RemoteControl(megatron_lite.TrainingHooks):
    def on_attach(self, run: megatron_lite.RunHandle) -> None:
        self.run = run

    def on_train_step_end(self, step: int, loss: float | None, step_time: float = 0.0) -> None:
        run = self.run
        if step % run.config.log_interval == 0:
            embedding = run.get_weight("embedding.word.weight")  # whole, in any layout
            run.log_metric("embedding_rms", embedding.square().mean().sqrt())
        if run.rank == 0 and run.config.save:  # a request from any one rank is enough
            for name, request in (("SAVE", run.request_save), ("STOP", run.request_stop)):
                if (file := Path(run.config.save, name)).exists():
                    file.unlink()
                    request()


if __name__ == "__main__":
    megatron_lite.pretrain(sys.argv[1:], hooks=[RemoteControl()])
