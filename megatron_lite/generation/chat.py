"""A conversation with the model, and what the user can type in it."""

import re
from collections.abc import Callable
from contextlib import suppress

from megatron_lite.data.records import encoding_problem
from megatron_lite.data.sft.fields import BadRow
from megatron_lite.data.sft.rows import Message, text_message
from megatron_lite.generation.prompts import Prompt, PromptEncoder, PromptTooLong

HELP = (
    "Type a message. /system TEXT starts anew with that system prompt, /clear starts anew, and "
    "Ctrl-D or /exit ends the chat."
)
EXIT = "/exit"


class Chat:
    """Keeps the messages. Every rank has one, and gives it the same lines."""

    def __init__(
        self, encoder: PromptEncoder, max_new_tokens: int, say: Callable[[str], None]
    ) -> None:
        self._encoder, self._max_new_tokens, self._say = encoder, max_new_tokens, say
        self._system: list[Message] = []
        self._turns: list[Message] = []

    def handle_line(self, line: str) -> Prompt | None:
        """Run a /command, or add a message. Returns the prompt to generate from, if any."""
        command, _, rest = line.strip().partition(" ")
        if encoding_problem(line):
            self._say("the line is not valid UTF-8, and is left out")
        elif command == "/system":
            self._system = [text_message("system", rest.strip())] if rest else []
            self._turns = []
        elif (command, rest) == ("/clear", ""):
            self._turns = []
        elif re.fullmatch("/[A-Za-z?]+", line.strip()):  # /help, or another program's command
            self._say(HELP)
        elif command:
            try:
                return self._ask(text_message("user", line))
            except BadRow as error:
                self._say(f"error: {error}. The message is left out.")
        return None

    def add_reply(self, text: str) -> None:
        self._turns.append(text_message("assistant", text))

    def _ask(self, question: Message) -> Prompt:
        """Add the question and return its prompt. Old exchanges are dropped to make room."""
        turns, positions = [*self._turns, question], self._encoder.max_positions
        most = positions - min(self._max_new_tokens, positions // 2)
        for first in range(0, len(turns) - 1, 2):
            with suppress(PromptTooLong):
                if len((prompt := self._prompt(turns[first:])).ids) <= most:
                    break
        else:
            first, prompt = len(turns) - 1, self._prompt([question])
        if first:
            self._say(
                f"the chat has outgrown the model's {positions:,} positions, so its first {first} "
                "messages are forgotten"
            )
        self._turns = turns[first:]
        return prompt

    def _prompt(self, turns: list[Message]) -> Prompt:
        return self._encoder.chat([*self._system, *turns])
