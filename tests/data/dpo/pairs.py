"""Preference pairs for the tiny chat model, and DPO written out over transformers."""

import copy
import random

import torch
import torch.nn.functional as F

from tests.checkpoint.lora.adapters import InFloat64
from tests.data.sft.chats import TAGGED_CHATML, WORDS, assistant, user


def pairs(count, seed=0):
    """Distinct rows, whose replies differ widely in length. Some prompts have earlier turns."""
    rng = random.Random(seed)

    def text(first, lengths=(3,)):
        return " ".join([str(first), *rng.choices(WORDS, k=rng.choice(lengths))])

    return [
        {
            "prompt": [user(text(n)), assistant(text(n))] * (n % 3 == 2) + [user(text(n))],
            "chosen": [assistant(text("yes", (0, 2, 20)))],
            "rejected": [assistant(text("no", (0, 2, 20)))],
        }
        for n in range(count)
    ]


class DpoOracle:
    """A policy and a frozen copy of it, in fp64, on one side of one pair at a time."""

    def __init__(self, folder, beta=0.1, kind="sigmoid", sft_weight=0.0, adapter=None):
        import transformers

        self.beta, self.kind, self.sft_weight = beta, kind, sft_weight
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        self.model = transformers.AutoModelForCausalLM.from_pretrained(folder).double()
        self.model.set_experts_implementation("eager")  # its grouped product takes no fp64
        with InFloat64():
            self.model.model.rotary_emb = type(self.model.model.rotary_emb)(self.model.config)
        if adapter:
            import peft

            self.model = peft.PeftModel.from_pretrained(self.model, adapter, is_trainable=True)
            self.model.double()
        self.reference = copy.deepcopy(self.model).requires_grad_(False)

    def log_probabilities(self, model, row, side):
        prompt, whole = (
            self.tokenizer.apply_chat_template(
                messages,
                chat_template=TAGGED_CHATML,
                return_dict=True,
                return_assistant_tokens_mask=True,
            )
            for messages in (row["prompt"], row["prompt"] + row[side])
        )
        ids, mask = torch.tensor(whole["input_ids"]), torch.tensor(whole["assistant_masks"]).bool()
        mask[: len(prompt["input_ids"])] = False
        with InFloat64():
            logits = model(ids[None]).logits[0, :-1]
        return -F.cross_entropy(logits, ids[1:], reduction="none")[mask[1:]]

    def losses_and_margins(self, rows):
        losses, margins = [], []
        for row in rows:
            chosen = self.log_probabilities(self.model, row, "chosen")
            rejected = self.log_probabilities(self.model, row, "rejected")
            won = chosen - self.log_probabilities(self.reference, row, "chosen")
            lost = rejected - self.log_probabilities(self.reference, row, "rejected")
            margins.append(self.beta * (won.sum() - lost.sum()))
            loss = {
                "sigmoid": -F.logsigmoid(margins[-1]),
                "hinge": F.relu(1 - margins[-1]),
                "ipo": (won.mean() - lost.mean() - 1 / (2 * self.beta)) ** 2,
            }[self.kind]
            losses.append(loss - self.sft_weight * chosen.mean())
        return torch.stack(losses), torch.stack(margins).detach()

    def step(self, rows, lr):
        """One step of SGD. Returns the loss, each pair's margin, and the gradients."""
        losses, margins = self.losses_and_margins(rows)
        trained = {name: w for name, w in self.model.named_parameters() if w.requires_grad}
        found = torch.autograd.grad(losses.mean(), [*trained.values()], materialize_grads=True)
        for weight, gradient in zip(trained.values(), found, strict=True):
            weight.data -= lr * gradient
        return losses.mean().item(), margins, dict(zip(trained, found, strict=True))

    @torch.no_grad()
    def score(self, rows):
        losses, margins = self.losses_and_margins(rows)
        return {
            "loss": losses.mean().item(),
            "reward_margin": margins.mean().item(),
            "reward_accuracy": (margins > 0).double().mean().item(),
        }
