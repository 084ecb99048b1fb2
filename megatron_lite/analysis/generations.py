"""The report's section on what a run generated for its --eval-prompts."""

from megatron_lite.analysis.history import ByIteration, History
from megatron_lite.telemetry.generated_text import preformatted

MAX_PROMPTS = 50
MAX_ITERATIONS = 20  # for each prompt


def generations_figure(run: History) -> str:
    """Each prompt with its latest text, and the earlier ones folded away. The newest come first."""
    answered = [(prompt, texts) for prompt, texts in run.generations.items() if texts.items()]
    answered.sort(key=lambda pair: -pair[1].last_iteration)
    parts = [_prompt_section(prompt, texts) for prompt, texts in answered[:MAX_PROMPTS]]
    if (more := len(answered) - MAX_PROMPTS) > 0:
        parts.append(f'<p class="note">And {more:,} more prompts, in the metrics file.</p>')
    body = "".join(parts)
    return body and f"<figure><figcaption>Generated text</figcaption>{body}</figure>"


def _prompt_section(prompt: str, texts: ByIteration[str]) -> str:
    *earlier, latest = texts.items()
    count = min(len(earlier), MAX_ITERATIONS - 1)
    shown = [earlier[number * len(earlier) // count] for number in reversed(range(count))]
    last, *rows = (_row(f"Iteration {at:,}", text) for at, text in (latest, *shown))
    sampled = f" ({count} of {len(earlier):,})" * (count < len(earlier))
    folded = f"<details><summary>Earlier iterations{sampled}</summary>{''.join(rows)}</details>"
    return f"<section>{_row('Prompt', prompt)}{last}{folded * bool(rows)}</section>"


def _row(label: str, text: str) -> str:
    return f'<div class="text"><span>{label}</span>{preformatted(text)}</div>'
