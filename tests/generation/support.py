"""Running `megatron-lite generate`, transformers' greedy tokens, and a scripted model."""

import json
import shutil
import tempfile
from itertools import pairwise
from pathlib import Path

import torch

from megatron_lite.arguments.environment import read_launch
from megatron_lite.arguments.generation import parse_generate
from megatron_lite.commands.local_ranks import run_on_ranks
from megatron_lite.recipes.generate import run_generation
from tests.checkpoint.models import TOKENS
from tests.support import words

# Shorter and longer than the tests' windows, and than YaRN's original 32 positions.
PROMPT_IDS = [TOKENS[0, start : start + n].tolist() for start, n in enumerate((9, 1, 37, 3, 14))]
PROMPTS = " ".join(["--prompt", *(repr(" ".join(map(str, ids))) for ids in PROMPT_IDS)])
EOD = 100
REPLY = "Q€\x1b[2J"  # a character of three tokens, and an order to clear the screen
SHOWN_REPLY = "Q€\\x1b[2J"


def generate(*flags):
    """The records of one command, run in this process."""
    return generate_all([flags])[0]


def generate_all(commands, ranks=1):
    """The records of each command. They share one launch."""
    with tempfile.TemporaryDirectory() as name:
        files = [Path(name, str(number)) for number in range(len(commands))]
        argvs = [words(*c, "--metrics-file", f) for c, f in zip(commands, files, strict=True)]
        run_on_ranks(ranks, _run_all, argvs) if ranks > 1 else _run_all(argvs)
        return [
            list(map(json.loads, f.read_text().splitlines())) if f.exists() else [] for f in files
        ]


def _run_all(argvs):
    for argv in argvs:
        assert run_generation(parse_generate(argv, read_launch().world_size))


def tokens_of(records):
    return [record["tokens"] for record in records]


def greedy(model, prompts, count, stop=EOD):
    """What transformers generates for each prompt alone."""
    options = {"max_new_tokens": count, "do_sample": False, "eos_token_id": stop, "pad_token_id": 0}
    return [
        model.generate(ids, attention_mask=torch.ones_like(ids), **options)[
            0, len(ids[0]) :
        ].tolist()
        for ids in (torch.tensor([prompt]) for prompt in prompts)
    ]


def write_scripted_model(chat_model, folder, scripts, **changes):
    """A model that answers each token of a script with the next, whatever came before it.

    A script is a text, or a list of ids.
    """
    import transformers

    shutil.copytree(chat_model, folder, dirs_exist_ok=True)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    config = transformers.AutoConfig.from_pretrained(folder, num_hidden_layers=2, **changes)
    with torch.random.fork_rng(), torch.no_grad():
        torch.manual_seed(0)
        model = transformers.LlamaForCausalLM(config)
        for layer in model.model.layers:
            layer.self_attn.o_proj.weight.zero_()
            layer.mlp.down_proj.weight.zero_()
        model.lm_head.weight.zero_()
        for script in scripts:
            is_text = isinstance(script, str)
            ids = tokenizer.encode(script, add_special_tokens=False) if is_text else script
            for before, after in pairwise(ids):
                model.lm_head.weight[after] += model.model.embed_tokens.weight[before]
    model.save_pretrained(folder)
    return folder
