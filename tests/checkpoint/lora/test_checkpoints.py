"""A LoRA run's checkpoints: what they hold, resuming them, and the base that they need."""

import shutil

import pytest
import torch

import megatron_lite
from megatron_lite.commands import convert
from megatron_lite.errors import ConfigError
from tests.checkpoint.support import (
    assert_identical,
    flip_byte,
    iteration,
    refusal,
    saved,
    tensors_in,
    train,
)
from tests.data.sft.chats import CHATML, TAGGED_CHATML, conversations, write_rows
from tests.generation.support import generate, tokens_of
from tests.support import TINY_JOB, launch, words

LORA = "--lora-rank 3 --lr 3e-2"
HF_JOB = """--tokenizer-type NullTokenizer --vocab-size 101 --mock-data --seq-length 8 --lr 1e-2
    --micro-batch-size 1 --global-batch-size 2 --train-iters 2 --eval-iters 0 --save-interval 1
    --lora-rank 2"""


def adapt(base, folder, *flags, **options):
    return train(folder, LORA, "--pretrained-checkpoint", base, *flags, **options)


def here(*flags):
    """A job in this process."""
    megatron_lite.pretrain(words(*flags))


def validation_loss(*flags):
    job = launch(TINY_JOB, "--skip-train --eval-iters 2", *flags)
    return job.events("eval")[0]["loss"]


@pytest.fixture(scope="module")
def made(unbroken, tmp_path_factory):
    root = tmp_path_factory.mktemp("lora") / "runs"
    shutil.copytree(unbroken[0], root / "base")
    job = adapt(root / "base", root / "lora", "--lora-dropout 0.2")
    return root.rename(root.with_name("kept")), job  # so that copies cannot find this base


@pytest.fixture
def runs(made, tmp_path):
    """Copies of the base and of its adapters, which have moved together."""
    root = shutil.copytree(made[0], tmp_path / "runs")
    return root / "base", root / "lora"


def test_it_holds_the_adapters_and_their_moments_alone(runs):
    tensors = tensors_in(iteration(runs[1], 6))
    modules = ["attention.q", "attention.k", "attention.v", "attention.proj", "mlp.up", "mlp.down"]
    assert tensors.keys() == {
        f"{moment}layers.{layer}.{module}.lora_{factor}"
        for moment in ("", "exp_avg.", "exp_avg_sq.")
        for layer in range(2)
        for module in modules
        for factor in "ab"
    }
    assert not torch.equal(*(tensors[f"layers.0.attention.{m}.lora_a"] for m in "qk"))


def test_a_resume_is_exact(made, runs):
    base, lora = runs
    job = adapt(base, lora, "--lora-dropout 0.2 --ckpt-step 2")
    assert job.losses == made[1].losses[2:]
    assert_identical(iteration(lora, 6), iteration(made[0] / "lora", 6))


@pytest.mark.slow
def test_it_resumes_under_another_layout(runs, tmp_path):
    base, other = runs[0], tmp_path / "other"
    expected = adapt(base, tmp_path / "alone").losses
    first = "--tensor-model-parallel-size 2 --use-megatron-fsdp --exit-interval 2"
    losses = adapt(base, other, first, ranks=4).losses
    losses += adapt(base, other, "--pipeline-model-parallel-size 2", ranks=2).losses
    assert losses == pytest.approx(expected, rel=1e-5)


def test_a_missing_or_changed_base_is_refused_and_a_moved_one_can_be_named(made, runs, tmp_path):
    base, lora = runs
    moved, resume = base.rename(tmp_path / "moved"), words(TINY_JOB, "--use-checkpoint-args")
    with pytest.raises(ConfigError, match=r"their base, .*base/iter_0000006. It is missing"):
        here(*resume, "--skip-train --eval-iters 1 --load", lora)
    shutil.copytree(iteration(moved, 4), iteration(base, 6))
    with pytest.raises(ConfigError, match=r"base/iter_0000006, whose index.json has changed"):
        here(*resume, "--skip-train --eval-iters 1 --load", lora)
    job = adapt(base, lora, "--ckpt-step 4 --lora-base", moved)
    assert job.losses == made[1].losses[4:]
    assert convert.main(words("--load", lora, "--save", tmp_path / "hf")) == 0  # it is recorded


def test_one_changed_byte_of_a_hugging_face_base_is_found(models, tmp_path):
    base, lora = shutil.copytree(models / "mistral", tmp_path / "base"), tmp_path / "lora"
    flags = (HF_JOB, "--pretrained-checkpoint", base, "--save", lora)
    here(*flags, "--exit-interval 1")
    flip_byte(base / "model.safetensors")
    assert "base, whose model.safetensors has changed" in refusal(
        launch(*flags, ranks=2, check=False)
    )
    with pytest.raises(ConfigError, match="llama3 was named as the base of an adapter"):
        here(*flags, "--lora-base", models / "mistral", models / "llama3")
    here(*flags, "--lora-base", models / "mistral")
    assert saved(lora) == [1, 2]


def test_retention_keeps_a_base(runs):
    base, lora = runs
    longer = "--train-iters 8 --override-opt-param-scheduler --keep-last-checkpoints 1"
    assert "6 is kept too, as the base of the LoRA adapters in" in train(base, longer).output
    assert saved(base) == [6, 8]
    train(base, longer, "--ckpt-step 6 --train-iters 7")
    assert validation_loss("--use-checkpoint-args --load", lora) > 0


def test_a_base_is_found_after_its_run_has_gone_back(runs):
    base, lora = runs
    before = validation_loss("--use-checkpoint-args --load", lora)
    train(base, "--ckpt-step 4 --clip-grad 0.01")
    assert (base / "iter_0000006.replaced.1").is_dir()
    assert validation_loss("--use-checkpoint-args --load", lora) == before


@pytest.mark.slow
def test_other_runs_and_exports_start_from_its_validation_loss(runs, tmp_path):
    base, lora = runs
    expected = validation_loss("--use-checkpoint-args --load", lora)
    assert abs(validation_loss("--load", base) - expected) > 1e-3
    for to in ("hf", "peft", "megatron"):
        assert convert.main(words("--load", lora, "--save", tmp_path / to, "--to", to)) == 0
    for flags in (
        ("--pretrained-checkpoint", lora),
        ("--pretrained-checkpoint", lora, "--lora-rank 2"),
        ("--lora-adapter", lora),
        *(("--pretrained-checkpoint", tmp_path / to) for to in ("hf", "peft", "megatron")),
    ):
        assert validation_loss(*flags) == pytest.approx(expected, rel=1e-6), flags

    job = adapt(tmp_path / "megatron", tmp_path / "again")
    assert (
        adapt(tmp_path / "megatron", tmp_path / "again", "--ckpt-step 4").losses == job.losses[4:]
    )


@pytest.mark.slow
def test_added_tokens_train_their_rows_and_the_exports_have_them(jobs, oracle, tmp_path):
    import peft
    import transformers

    template, rows = tmp_path / "end.jinja", conversations(12)
    template.write_text(CHATML.replace("<|im_end|>", "<|fin|>"))
    data = write_rows(tmp_path / "rows.jsonl", rows)
    job = jobs.run(
        *("--train-data-path", data, "--valid-data-path", data, "--chat-template", template),
        *("--lora-rank 2 --add-special-tokens <|fin|> --lr 3e-2 --save", tmp_path / "run"),
    )
    for to in ("hf", "peft"):
        assert (
            convert.main(words("--load", tmp_path / "run", "--save", tmp_path / to, "--to", to))
            == 0
        )
    merged = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "hf")
    for name in ("model.embed_tokens.weight", "lm_head.weight"):
        old, new = oracle.model.get_parameter(name).float(), merged.get_parameter(name)
        assert torch.equal(new[:-1], old) and (new[-1] - old.mean(0)).abs().max() > 0.02

    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "peft")
    tagged = TAGGED_CHATML.replace("<|im_end|>", "<|fin|>")
    for model in (merged, peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "peft")):
        losses = []
        for row in rows:
            found = tokenizer.apply_chat_template(
                row["messages"],
                chat_template=tagged,
                return_dict=True,
                return_assistant_tokens_mask=True,
            )
            ids, mask = (
                torch.tensor(found["input_ids"]),
                torch.tensor(found["assistant_masks"]).bool(),
            )
            logits = model(ids[None]).logits[0, :-1]
            losses.append(
                torch.nn.functional.cross_entropy(logits, ids[1:], reduction="none")[mask[1:]]
            )
        assert torch.cat(losses).mean().item() == pytest.approx(
            job.events("eval")[-1]["loss"], rel=1e-5
        )

    sources = (jobs.model, *(tmp_path / name for name in ("hf", "run", "peft")))
    prompts = "--prompt a 'a longer one' --max-new-tokens 8"
    base, *tuned = (tokens_of(generate("--load", source, prompts)) for source in sources)
    assert tuned == [tuned[0]] * 3 and base != tuned[0]


def test_mistakes_are_named(runs, tmp_path):
    base, lora = runs
    for flags, message in (
        (["--lora-rank 2"], "name that with --pretrained-checkpoint"),
        (["--lora-rank 2 --load", tmp_path / "none"], "there is none to load"),
        (["--lora-alpha 2"], "--lora-alpha needs --lora-rank"),
        (["--lora-rank 2 --load", base], "was trained without LoRA"),
        (["--load", lora], "holds LoRA adapters of rank 3"),
        (["--lora-rank 2 --use-checkpoint-args --load", lora], "--lora-rank 2 does not fit"),
        (["--lora-adapter", base], "iter_0000006 holds no adapter"),
        (["--lora-adapter", tmp_path / "none"], "none holds no adapter"),
        (["--lora-rank 2 --lora-target-modules qproj --load", base], "choose from q_proj, k_proj"),
        (["--lora-rank 2 --lora-target-modules lm_head --load", base], "take no adapter"),
        (["--lora-rank 2 --freeze *lora* --load", base], "leaves nothing to train"),
    ):
        with pytest.raises(ConfigError, match=message):
            here(TINY_JOB, *flags)
    with pytest.raises(ConfigError, match="without --lora-rank; export it with --to hf"):
        convert.main(words("--load", base, "--save", tmp_path / "out", "--to peft"))
