"""What `megatron-lite generate` runs: a job that loads a model as training does, and decodes."""

import sys
import time
from collections.abc import Sequence
from contextlib import redirect_stdout
from dataclasses import replace
from pathlib import Path
from typing import TextIO

from megatron_lite.arguments.generation import GenerateInvocation
from megatron_lite.config import Config, GenerationConfig
from megatron_lite.data.sft.fields import BadRow
from megatron_lite.data.sft.template_choice import with_template
from megatron_lite.data.stop_ids import stop_ids
from megatron_lite.data.tokenizers import Tokenizer, load_tokenizer
from megatron_lite.data.workload import Workload
from megatron_lite.errors import ConfigError, TrainingError
from megatron_lite.formats.manifest import MANIFEST, read_manifest
from megatron_lite.formats.storage import is_file
from megatron_lite.generation import chat
from megatron_lite.generation.engine import Generation, generate
from megatron_lite.generation.prompts import Prompt, PromptEncoder, read_prompts
from megatron_lite.generation.terminal import TextStream, read_line
from megatron_lite.parallel.context import ParallelContext
from megatron_lite.run import Run, start_run


def run_generation(invocation: GenerateInvocation) -> bool:
    """Returns False if it was cut short. Only the text goes to stdout, so that it can be piped."""
    out, inputs = sys.stdout, _Inputs(invocation)
    with (
        redirect_stdout(sys.stderr),
        start_run(invocation.config, inputs.open, (), time.perf_counter, invocation.notes) as run,
    ):
        session = _Session(run, invocation.settings, out if run.parallel.rank == 0 else None)
        if not invocation.chat:
            return session.complete(inputs.prompts)
        session.chat()
        return True


class _Inputs:
    """Reads the prompts before the weights are loaded, so that a mistake shows at once."""

    def __init__(self, invocation: GenerateInvocation) -> None:
        self._invocation = invocation
        self.prompts: list[Prompt] = []

    def open(self, config: Config, parallel: ParallelContext) -> Workload:
        notes: list[str] = []
        with parallel.barrier.sync_errors():
            tokenizer = load_tokenizer(config.tokenizer)
            if config.tokenizer.chat_template:
                tokenizer = with_template(config, tokenizer)[0]
            config = config.with_vocabulary(tokenizer.vocab_size)
            if parallel.rank == 0:  # the file may be a pipe, or on this node alone
                self.prompts = self._read(tokenizer, config.model.max_position_embeddings, notes)
        self.prompts = parallel.host.broadcast_object(self.prompts)
        return Workload(config, tokenizer, lambda consumed, state: iter(()), notes=notes)

    def _read(self, tokenizer: Tokenizer, positions: int, notes: list[str]) -> list[Prompt]:
        invocation, encoder = self._invocation, PromptEncoder(tokenizer, positions)
        if invocation.prompts_file:
            return read_prompts(invocation.prompts_file, tokenizer, positions, notes.append)
        prompts: list[Prompt] = []
        try:
            if invocation.chat:
                encoder.check_template()
            prompts.extend(map(encoder.text, invocation.prompts))
        except BadRow as error:
            number = f" number {len(prompts) + 1}" if invocation.prompts[1:] else ""
            flag = "--chat" if invocation.chat else f"--prompt{number}"
            raise ConfigError(f"{flag}: {error}.") from None
        return prompts


class _Session:
    """All ranks make the same calls. Only rank 0 has an `out`, and reads the user's lines."""

    def __init__(self, run: Run, settings: GenerationConfig, out: TextIO | None) -> None:
        self._run, self._settings, self._out = run, settings, out
        self._tokenizer, self._say = run.workload.tokenizer, run.log.print_rank_0
        restored = run.checkpoints.restored
        assert restored is not None
        with run.parallel.barrier.sync_errors():
            folder = Path(restored.source)
            saved = read_manifest(folder) if is_file(folder / MANIFEST) else None
            data_state = saved.data_state if saved else None
            self._stops = stop_ids(self._tokenizer, restored.huggingface, data_state, self._say)
        self._iteration = saved.progress.iteration if saved else 0
        weights = f", the weights of iteration {self._iteration}" if saved else ""
        stops = ", ".join(repr(self._tokenizer.decode([stop])) for stop in self._stops)
        self._say(f"generating with {restored.source}{weights}; a text stops at {stops}")
        self._has_reader = True
        run.supervisor.announces_interrupt = False

    def complete(self, prompts: Sequence[Prompt]) -> bool:
        """Returns whether every prompt was finished."""
        started = time.perf_counter()
        results = self._generate(prompts, [prompt.text for prompt in prompts], self._settings)
        tokens, seconds = sum(len(r.tokens) for r in results), time.perf_counter() - started
        self._say(
            f"generated {tokens:,} tokens in {seconds:.2f} s ({tokens / seconds:,.1f} tokens/s)"
        )
        return sum(result.finish_reason != "interrupted" for result in results) == len(prompts)

    def chat(self) -> None:
        run, settings = self._run, self._settings
        encoder = PromptEncoder(self._tokenizer, run.config.model.max_position_embeddings)
        conversation = chat.Chat(encoder, settings.max_new_tokens, self._say)
        self._say(chat.HELP)
        while (line := self._next_line()) is not None and line.strip() != chat.EXIT:
            if prompt := conversation.handle_line(line):
                (result,) = self._generate([prompt], [""], settings)
                conversation.add_reply(result.text)
                # So that a question asked again, after /clear, gets another sample.
                settings = replace(settings, seed=settings.seed + 1)
                if run.parallel.world.size == 1:  # a launcher would be ending its ranks by now
                    run.supervisor.forget_interrupt()
                elif result.finish_reason == "interrupted":
                    return

    def _generate(
        self, prompts: Sequence[Prompt], openings: Sequence[str], settings: GenerationConfig
    ) -> list[Generation]:
        run = self._run
        stream = TextStream(
            self._out, openings, lambda result: run.log.write_record(result.record(self._iteration))
        )

        def should_stop() -> bool:
            run.supervisor.set_phase("generation", self._iteration)
            return stream.is_closed or run.supervisor.is_interrupted()

        results = generate(
            run.model,
            self._tokenizer,
            prompts,
            self._stops,
            settings,
            streamer=stream,
            should_stop=should_stop,
        )
        self._has_reader = not stream.is_closed
        with run.parallel.barrier.sync_errors():
            if any(result.finish_reason == "not_finite" for result in results):
                fix = "--bf16 in place of --fp16" * (run.config.kernels.dtype == "float16")
                raise TrainingError(
                    f"the model's logits are not finite; try {fix or 'an earlier checkpoint'}."
                )
        return results

    def _next_line(self) -> str | None:
        """The user may take any time, which is no hang."""
        run, line = self._run, None
        with run.untimed_barrier():
            if self._out and self._has_reader and not run.supervisor.is_interrupted():
                line = read_line(self._out)
            run.parallel.barrier.await_rank_0()
        return run.parallel.host.broadcast_object(line)
