"""A tiny chat model, conversations for it, and an oracle that shares no code with the trainer."""

import copy
import json
import random
import re
import shutil
from pathlib import Path

import torch

from megatron_lite.config import SftConfig
from megatron_lite.data.batch import NO_TARGET
from megatron_lite.data.records import Record
from megatron_lite.data.sft.encoding import ConversationEncoder, as_sample
from tests.support import ROOT

WORDS = "the a cat dog sat ran on under mat tree yes no 42 naïve 日本 , . ?".split()  # noqa: SIM905
SPECIAL = ["<|im_start|>", "<|im_end|>", "<s>", "</s>", "<|end|>"]

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
# The same text, with the tags from which transformers itself can tell the targets.
TAGGED_CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{% if m.role == 'assistant' %}"
    "{% generation %}{{ m.content }}<|im_end|>{% endgeneration %}"
    "{% else %}{{ m.content }}<|im_end|>{% endif %}{{ '\\n' }}{% endfor %}"
)
TOOLS_TEMPLATE = ROOT / "examples" / "chatml_tools.jinja"
TOPK = 2  # of the sparse model
CASES = Path(__file__).parent / "cases"


def build_model(folder):
    """A random Llama whose tokenizer pads with its EOS, and puts a BOS before plain text."""
    import transformers
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=400,
        special_tokens=SPECIAL,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    backend.train_from_iterator([*WORDS, " ".join(WORDS), "user", "assistant", "system"], trainer)
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 2)])
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="<|im_end|>", pad_token="<|im_end|>"
    )
    tokenizer.chat_template = CHATML
    tokenizer.save_pretrained(folder)
    config = transformers.LlamaConfig(
        vocab_size=len(tokenizer),
        hidden_size=32,
        intermediate_size=64,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        max_position_embeddings=4096,
        initializer_range=0.3,  # large, so that tokens' losses differ and a wrong mean shows
        bos_token_id=2,
        eos_token_id=1,
    )
    with torch.random.fork_rng():
        torch.manual_seed(0)
        transformers.LlamaForCausalLM(config).save_pretrained(folder)


def build_sparse_model(dense_folder, folder):
    """A random Qwen2-MoE, which has a shared expert, with the dense model's tokenizer."""
    import transformers

    shutil.copytree(dense_folder, folder)
    dense = transformers.AutoConfig.from_pretrained(folder).to_dict()
    kept = "vocab_size hidden_size num_hidden_layers num_attention_heads num_key_value_heads"
    config = transformers.Qwen2MoeConfig(
        **{key: dense[key] for key in [*kept.split(), "initializer_range", "eos_token_id"]},
        num_experts=4,
        num_experts_per_tok=TOPK,
        moe_intermediate_size=16,
        shared_expert_intermediate_size=16,
    )
    with torch.random.fork_rng():
        torch.manual_seed(0)
        transformers.Qwen2MoeForCausalLM(config).save_pretrained(folder)
    return folder


def user(content, **more):
    return {"role": "user", "content": content, **more}


def assistant(content, **more):
    return {"role": "assistant", "content": content, **more}


def conversations(count, seed=0):
    """Distinct chats of one or two exchanges, whose replies differ widely in length."""
    rng = random.Random(seed)

    def text(length):
        return " ".join(rng.choices(WORDS, k=length))

    return [
        {
            "messages": [
                message
                for _ in range(rng.choice([1, 1, 2]))
                for message in (user(f"{n} {text(3)}"), assistant(text(rng.choice([1, 2, 5, 25]))))
            ]
        }
        for n in range(count)
    ]


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def encoder_for(tokenizer, template=CHATML, limit=4096, **settings):
    return ConversationEncoder(
        tokenizer.with_chat_template(template).huggingface(), limit, SftConfig(**settings)
    )


def encoder_with_tags(tokenizer, template, **settings):
    """With the template's `<|...|>` tags, and those of the roles, as special tokens."""
    hf = copy.deepcopy(tokenizer.with_chat_template(template).huggingface())
    roles = [f"<|{role}|>" for role in ("system", "user", "assistant", "tool")]
    hf.add_tokens([*re.findall(r"<\|\w+\|>", template), *roles], special_tokens=True)
    return ConversationEncoder(hf, 4096, SftConfig(**settings))


def case(name):
    """The template, or else the rows, of a file in `cases/`."""
    text = (CASES / name).read_text()
    return text if name.endswith(".jinja") else list(map(json.loads, text.splitlines()))


def encode(encoder, row):
    return encoder.encode(Record("chats.jsonl", 7, json.dumps(row)))


def targets_of(encoder, row):
    """The text of each unbroken run of labels."""
    runs = [[]]
    for label in as_sample(encode(encoder, row).tokens).labels.tolist():
        if label == NO_TARGET:
            runs.append([])
        else:
            runs[-1].append(label)
    return [encoder.tokenizer.decode(run) for run in runs if run]


class Oracle:
    """transformers, one conversation at a time, with no padding and no packing."""

    def __init__(self, folder):
        import transformers

        self.tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        self.model = transformers.AutoModelForCausalLM.from_pretrained(folder).double()

    def labelled(self, row):
        found = self.tokenizer.apply_chat_template(
            row["messages"],
            chat_template=TAGGED_CHATML,
            return_dict=True,
            return_assistant_tokens_mask=True,
        )
        ids, mask = torch.tensor(found["input_ids"]), torch.tensor(found["assistant_masks"])
        return ids, torch.where(mask.bool(), ids, -100)[1:]

    def loss(self, rows):
        """The token-weighted loss, as a tensor, and the number of targets."""
        total, count = 0, 0
        for ids, labels in map(self.labelled, rows):
            logits = self.model(ids[None]).logits[0, :-1]
            total += torch.nn.functional.cross_entropy(logits, labels, reduction="sum")
            count += int((labels != -100).sum())
        return total / count, count

    @torch.no_grad()
    def score(self, rows):
        loss, count = self.loss(rows)
        return {"loss": loss.item(), "samples": len(rows), "loss_tokens": count}
