"""Writes a small corpus and a few chats from Python's own documentation, with nothing to download.

    python examples/sample_data.py FOLDER

corpus.txt has the paragraphs of `help()`'s topics. Each row of chats.jsonl asks what a method of a
built-in type does, and answers with the first line of its docstring.
"""

import argparse
import json
import random
import textwrap
from pathlib import Path
from pydoc_data.topics import topics

TYPES = (str, list, set)
QUESTIONS = ("What does {} do?", "Explain {}.", "Tell me about {}.", "What is {} for?")


def paragraphs() -> list[str]:
    """Each only once, since topics overlap and the validation set must not be seen in training."""
    found = {textwrap.dedent(part).strip() for t in topics.values() for part in t.split("\n\n")}
    texts = sorted(text for text in found if len(text) > 60 and text[0].isalpha())
    random.Random(0).shuffle(texts)
    return texts


def chats() -> list[object]:
    rows: list[object] = []
    for kind in TYPES:
        for name, method in sorted(vars(kind).items()):
            answer = (method.__doc__ or "").partition("\n")[0]
            if not name.startswith("_") and answer.endswith("."):
                for question in QUESTIONS:
                    ask = {"role": "user", "content": question.format(f"{kind.__name__}.{name}")}
                    rows.append({"messages": [ask, {"role": "assistant", "content": answer}]})
    random.Random(0).shuffle(rows)
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    folder.mkdir(parents=True, exist_ok=True)
    texts, rows = paragraphs(), chats()
    (folder / "corpus.txt").write_text("\n\n".join(texts) + "\n", encoding="utf-8")
    (folder / "chats.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    print(f"wrote corpus.txt ({len(texts):,} paragraphs) and chats.jsonl ({len(rows):,} chats)")


if __name__ == "__main__":
    main()
