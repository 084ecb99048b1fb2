import csv
import json

import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from megatron_lite.config import DpoConfig
from megatron_lite.data.batch import MicroBatch
from megatron_lite.data.batch_text import mark_targets, unpack_samples
from megatron_lite.data.dpo.encoding import PairEncoder
from megatron_lite.data.pairs import pair_keys, targets_per_side
from megatron_lite.data.sft.dataset import load_sft_dataset
from megatron_lite.data.sft.encoding import as_sample
from megatron_lite.errors import DataError
from tests.data.dpo.pairs import pairs
from tests.data.sft.chats import assistant, encode, encoder_for, user, write_rows

ASKED, YES, NO = [user("a cat?")], [assistant("yes")], [assistant("no")]
EARLIER = [user("a dog?"), assistant("a mat")]
HUMAN = "\n\nHuman: a dog?\n\nAssistant: a mat\n\nHuman: a cat?\n\nAssistant:"
ROW = {"prompt": ASKED, "chosen": YES, "rejected": NO}


def turn(role, text):
    return f"<|im_start|>{role}\n{text}<|im_end|>\n"


def replies(prompt):
    return [f"{prompt}<|im_start|>assistant\n[[{reply}<|im_end|>]]\n" for reply in ("yes", "no")]


def share_gpt(messages):
    names = {"user": "human", "assistant": "gpt"}
    return [{"from": names[m["role"]], "value": m["content"]} for m in messages]


def pair_encoder(tokenizer, limit=256, **options):
    return PairEncoder(tokenizer.huggingface(), limit, DpoConfig(**options))


@pytest.fixture(scope="module")
def encoder(tokenizer):
    return pair_encoder(tokenizer)


def batch_of(encoder, row):
    return MicroBatch.pack([as_sample(encode(encoder, row).tokens)])


@pytest.fixture(scope="module")
def sides(encoder, tokenizer):
    """A row's two sides as text, with their targets marked."""

    def shown(row, encoder=encoder):
        return [mark_targets(*s, tokenizer) for s in unpack_samples(batch_of(encoder, row), None)]

    return shown


@pytest.mark.parametrize(
    "row",
    [
        ROW,
        {"prompt": "a cat?", "chosen": "yes", "rejected": "no"},
        {"prompt": "a cat?", "chosen": YES, "rejected": NO},
        {"prompt": ASKED, "chosen": "yes", "rejected": "no"},
        {"messages": ASKED + NO, "chosen": YES, "rejected": NO},
        {"chosen": ASKED + YES, "rejected": ASKED + NO},
        {"prompt": "a cat?", "chosen": ASKED + YES, "rejected": ASKED + NO},
        {"prompt": ASKED, "chosen": ASKED + YES, "rejected": ASKED + NO},
        {key.title(): json.dumps(value) for key, value in ROW.items()},
        {
            "prompt": "a cat?",
            "chosen": '[{"role": "assistant", "text": "yes"}]',
            "rejected": '[{"role": "assistant", "text": "no"}]',
        },
        {"system": "", "question": "a cat?", "chosen": "yes", "rejected": "no"},
        {"instruction": "a cat?", "input": "", "chosen_response": "yes", "rejected_response": "no"},
        {"messages": ASKED + YES, "rejected_response": "no"},
        {"messages": ASKED + YES, "chosen": YES[0], "rejected": NO[0]},
        {
            "conversations": share_gpt(ASKED),
            "chosen": share_gpt(YES)[0],
            "rejected": share_gpt(NO)[0],
        },
    ],
)
def test_every_shape_of_row_is_the_same_pair(encoder, sides, row):
    assert sides(row) == replies(turn("user", "a cat?"))
    assert encode(encoder, row).counts.unread == {}


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": EARLIER + ASKED, "chosen": YES, "rejected": NO},
        {"chosen": EARLIER + ASKED + YES, "rejected": EARLIER + ASKED + NO},
        {"history": [["a dog?", "a mat"]], "prompt": "a cat?", "chosen": "yes", "rejected": "no"},
        {"chosen": f"{HUMAN} yes", "rejected": f"{HUMAN} no"},
        {"chosen": f"{HUMAN.strip()} yes", "rejected": f"{HUMAN} no".replace("\n", "\r\n")},
        {"prompt": HUMAN, "chosen": " yes", "rejected": " no"},
    ],
)
def test_a_reply_within_the_prompt_is_no_target(sides, row):
    prompt = turn("user", "a dog?") + turn("assistant", "a mat") + turn("user", "a cat?")
    assert sides(row) == replies(prompt)


def test_a_reply_that_is_json_stays_text(sides):
    chosen, rejected = '{"from": "Paris", "to": "Rome"}', '[{"role": "admin"}]'
    first, second = sides({"prompt": "a cat?", "chosen": chosen, "rejected": rejected})
    assert f"[[{chosen}<|im_end|>]]" in first and f"[[{rejected}<|im_end|>]]" in second


def test_a_system_prompt_is_kept_and_other_keys_are_listed(encoder, sides):
    row = ROW | {"system": "42", "score_chosen": 9}
    assert sides(row) == replies(turn("system", "42") + turn("user", "a cat?"))
    assert "score_chosen" in encode(encoder, row).counts.describe(256)


def test_text_with_no_prompt_is_scored_from_where_the_sides_differ(encoder, sides):
    row = {"chosen": "the cat sat", "rejected": "the cat ran on<|im_end|>"}
    assert sides(row) == ["<s>the cat[[ sat<|im_end|>]]", "<s>the cat[[ ran on<|im_end|>]]"]
    assert "1 pairs are plain text" in encode(encoder, row).counts.describe(256)


def test_a_rendered_prompt_goes_through_no_template(tokenizer, sides):
    prompt = turn("user", "a cat?") + "<|im_start|>assistant\n"
    row = {"prompt": prompt, "chosen": "yes<|im_end|>", "rejected": "no"}
    assert sides(row) == [f"<s>{prompt}[[{reply}<|im_end|>]]" for reply in ("yes", "no")]
    identity = pair_encoder(tokenizer, sft_tokenizer_prompt_format="identity")
    found = sides({"prompt": "the cat", "chosen": " sat", "rejected": " ran"}, identity)
    assert found == ["<s>the cat[[ sat<|im_end|>]]", "<s>the cat[[ ran<|im_end|>]]"]


SAME = "the cat sat " * 20


@pytest.mark.parametrize(
    ("row", "count"),
    [
        (ROW | {"rejected": YES}, "equal"),
        ({"chosen": "the cat", "rejected": "the cat"}, "equal"),
        ({"chosen": f"{HUMAN} yes", "rejected": f"{HUMAN} yes"}, "equal"),
        ({"prompt": "a", "chosen": "yes", "rejected": "yes<|im_end|>"}, "equal"),
        ({"prompt": "a", "chosen": SAME + "yes", "rejected": SAME + "no"}, "cut_equal"),
        ({"chosen": SAME + "yes", "rejected": SAME + "no"}, "cut_equal"),
        (ROW | {"prompt": SAME}, "dropped"),
        (ROW | {"weight": 0}, "dropped"),
    ],
)
def test_a_pair_that_can_teach_nothing_is_counted_and_dropped(tokenizer, row, count):
    encoded = encode(pair_encoder(tokenizer, limit=32), row)
    assert encoded.tokens is None
    assert {k: n for k, n in vars(encoded.counts).items() if n} == {"rows": 1, count: 1}


def test_each_side_is_cut_by_itself(tokenizer):
    encoder, row = pair_encoder(tokenizer, limit=32), ROW | {"chosen": SAME}
    assert batch_of(encoder, row).segments == (32, batch_of(encoder, ROW).segments[1])
    assert encode(encoder, row).counts.cut == 1


@pytest.mark.parametrize(
    ("row", "problem"),
    [
        ({"messages": ASKED + YES}, "use `megatron-lite sft`"),
        ({"prompt": "a", "completion": "b", "label": True}, 'expected the keys "chosen"'),
        ({"prompt": "a", "chosen": "b"}, 'expected the keys "chosen" and "rejected"'),
        ({"prompt": "a", "chosen": True, "rejected": False}, "must hold the reply itself"),
        ({"prompt": "a", "chosen": "b", "rejected": ["c", "d"]}, "give each pair its own row"),
        ({"chosen": YES, "rejected": NO}, 'the replies have no "prompt"'),
        ({"chosen": "yes", "rejected": "no"}, 'has no "prompt"'),
        ({"chosen": ASKED + YES, "rejected": NO}, "in both or in neither"),
        ({"chosen": ASKED + YES, "rejected": EARLIER}, "two replies to one prompt"),
        (ROW | {"images": ["cat.png"]}, "holds media"),
    ],
)
def test_a_bad_row_is_named_with_its_fix(encoder, row, problem):
    with pytest.raises(DataError, match=f"chats.jsonl:7: .*{problem}"):
        encode(encoder, row)


@pytest.mark.parametrize(
    "row",
    [
        ROW,
        {"chosen": f"{HUMAN} yes", "rejected": f"{HUMAN} no"},
        {"conversations": share_gpt(ASKED), "chosen": YES[0], "rejected": NO[0]},
    ],
)
def test_sft_points_to_dpo(tokenizer, row):
    with pytest.raises(DataError, match="`megatron-lite dpo`"):
        encode(encoder_for(tokenizer), row)


def test_csv_and_parquet_give_the_tokens_of_json_lines(encoder, tmp_path):
    rows = pairs(4)
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "rows.parquet")
    with (tmp_path / "rows.csv").open("w", newline="", encoding="utf-8-sig") as file:
        csv.writer(file).writerows([rows[0], *(map(json.dumps, row.values()) for row in rows)])
    write_rows(tmp_path / "rows.jsonl", rows)
    found = [
        load_sft_dataset(str(tmp_path / f"rows.{kind}"), encoder, "", str(tmp_path))
        for kind in ("jsonl", "csv", "parquet")
    ]
    assert {(len(each), each.tokens.tobytes()) for each in found} == {
        (4, found[0].tokens.tobytes())
    }


def test_a_pairs_key_depends_on_its_contents_alone(encoder):
    swapped = ROW | {"chosen": NO, "rejected": YES}
    first, second = (as_sample(encode(encoder, row).tokens) for row in (ROW, swapped))
    keys = pair_keys(MicroBatch.pack([first, second, first], multiple=64))
    assert keys[0] == keys[2] == pair_keys(MicroBatch.pack([first]))[0] != keys[1]


TEXT = st.sampled_from(["", " ", "yes", "yes no", "<s>", "<|im_end|>", HUMAN, f"{HUMAN} no", SAME])
MESSAGE = st.fixed_dictionaries(
    {"role": st.sampled_from(["user", "assistant", "assistant", "system"]), "content": TEXT},
    optional={"weight": st.sampled_from([0, 1])},
)
JUNK = st.sampled_from([None, 1.5, True, {}, [[]], ["a", "b"], [{"role": 1}], '[{"role":'])
VALUE = TEXT | st.lists(MESSAGE, max_size=3) | MESSAGE | JUNK
OTHER_KEYS = ["prompt", "messages", "input", "system", "history", "tools"]


@settings(max_examples=200)
@given(
    st.fixed_dictionaries({"chosen": VALUE, "rejected": VALUE}),
    st.dictionaries(st.sampled_from(OTHER_KEYS), VALUE, max_size=2),
)
def test_any_row_is_a_usable_pair_or_counted_or_an_error_that_names_its_line(
    short_encoder, row, more
):
    try:
        encoded = encode(short_encoder, row | more)
    except DataError as error:
        assert str(error).startswith("chats.jsonl:7: ")
        return
    counts = encoded.counts
    assert counts.dropped + counts.equal + counts.cut_equal == (encoded.tokens is None)
    if encoded.tokens is not None:
        batch = MicroBatch.pack([as_sample(encoded.tokens)])
        (chosen, _), (rejected, _) = unpack_samples(batch, None)
        assert chosen.tolist() != rejected.tolist() and max(batch.segments) <= 40
        assert targets_per_side(batch).min() > 0 and targets_per_side(batch).sum() == counts.targets


@pytest.fixture(scope="module")
def short_encoder(tokenizer):
    return pair_encoder(tokenizer, limit=40)
