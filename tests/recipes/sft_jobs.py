"""Fine-tuning jobs through the public API. Importing transformers is slow, so ranks run many."""

import json
from pathlib import Path

import megatron_lite
from megatron_lite.commands import convert
from megatron_lite.commands.local_ranks import run_on_ranks
from tests.support import Job, words

BASE = "--seq-length 128 --micro-batch-size 1 --global-batch-size 4 --lr 1e-3 --log-interval 1"


class Jobs:
    """Each job gets a new metrics file in `folder`, and all share a cache there."""

    def __init__(self, model, folder):
        self.model, self.folder, self.count = model, folder, 0

    def flags(self, *flags):
        self.count += 1
        return words(
            BASE,
            *("--pretrained-checkpoint", self.model, "--data-cache-path", self.folder / "cache"),
            *flags,
            *("--metrics-file", self.folder / f"metrics-{self.count}.jsonl"),
        )

    def run(self, *flags, **options):
        """One job, in this process."""
        argv = self.flags(*flags)
        megatron_lite.finetune(argv, **options)
        return job_of(argv)

    def on_ranks(self, ranks, jobs):
        """For `{name: (flags, make_valid_sets)}`: each job's records, or each rank's failure."""
        planned = [(self.flags(*flags), make) for flags, make in jobs.values()]
        by_rank = run_on_ranks(ranks, _run_all, planned) if ranks > 1 else [_run_all(planned)]
        failures = zip(*by_rank, strict=True)
        return {
            name: list(failed) if any(failed) else job_of(argv)
            for name, (argv, _), failed in zip(jobs, planned, failures, strict=True)
        }


def _run_all(jobs):
    failures = []
    for argv, make_valid_sets in jobs:
        try:
            megatron_lite.finetune(argv, valid_sets=make_valid_sets and make_valid_sets())
        except (megatron_lite.Error, ConnectionError) as error:
            failures.append(f"{type(error).__name__}: {error}")
        else:
            failures.append(None)
    return failures


def job_of(argv):
    return Job([0], "", [json.loads(line) for line in Path(argv[-1]).read_text().splitlines()])


def scores(job, split="valid"):
    """The last score of each set."""
    return {
        record["dataset"]: {key: record[key] for key in ("loss", "samples", "loss_tokens")}
        for record in job.events("eval")
        if record["split"] == split
    }


def exported(checkpoint):
    """The Hugging Face folder of a run's last checkpoint."""
    folder = checkpoint.with_name(f"{checkpoint.name}-hf")
    assert convert.main(["--load", str(checkpoint), "--save", str(folder), "--to", "hf"]) == 0
    return folder


def answer(folder, messages, most=20):
    """What transformers generates from an exported model, up to its stop token."""
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    prompt = tokenizer.apply_chat_template(
        messages, add_generation_prompt=True, return_dict=True, return_tensors="pt"
    )
    ids = model.generate(**prompt, max_new_tokens=most, do_sample=False)[0]
    return tokenizer.decode(ids[prompt["input_ids"].shape[1] :])
