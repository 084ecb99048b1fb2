"""Counts what a chat template leaves out of a conversation, or changes in it."""

from collections.abc import Sequence

from megatron_lite.data.sft.counts import RowCounts
from megatron_lite.data.sft.fields import BadRow, unread_key
from megatron_lite.data.sft.marks import Rendering
from megatron_lite.data.sft.rows import Conversation, tool_calls
from megatron_lite.data.sft.template import ChatTemplate


def count_omissions(
    template: ChatTemplate, rendering: Rendering, conversation: Conversation, replies: Sequence[int]
) -> RowCounts:
    """`replies` are the turns that are targets."""
    messages = conversation.messages
    # A tool's name only links its result to a call, but a speaker's name is text.
    unnamed = sum(
        message["role"] != "tool" and message["name"] not in rendering.text_around(turn)
        for turn, message in enumerate(messages)
        if "name" in message
    )
    return RowCounts(
        partly_rendered=int(template.leaves_out(rendering)),
        reasoning_dropped=sum(_drops_reasoning(rendering, conversation, turn) for turn in replies),
        trimmed=int(any(rendering.trims(turn, m["content"]) for turn, m in enumerate(messages))),
        empty_replies=sum(
            not (messages[turn]["content"].strip() or tool_calls(messages[turn]))
            for turn in replies
        ),
        unread={unread_key("message", "name"): unnamed} if unnamed else {},
    )


def _drops_reasoning(rendering: Rendering, conversation: Conversation, turn: int) -> bool:
    """Whether the template drops a turn's reasoning. That is an error only in the last turn."""
    thoughts = conversation.reasoning(turn)
    drops = any(thought not in rendering.text_around(turn) for thought in thoughts)
    if drops and turn == len(conversation.messages) - 1:
        raise BadRow(
            f"the chat template would drop the reasoning of message {turn + 1}; give "
            "--chat-template FILE with one that renders it, or take it out of the row"
        )
    return drops
