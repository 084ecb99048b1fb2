"""Strategies: JSON documents that are almost right, and slices."""

from hypothesis import strategies as st

JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner),
    max_leaves=5,
)


def mutated(value, data):
    """A JSON document with one value, at any depth, replaced or removed."""
    if not value or not isinstance(value, dict | list) or data.draw(st.integers(0, 9)) == 5:
        return data.draw(st.integers(-2, 70) | JSON)
    key = data.draw(st.sampled_from(list(value) if isinstance(value, dict) else range(len(value))))
    value = value.copy()
    if data.draw(st.integers(0, 9)) == 5:
        del value[key]
    else:
        value[key] = mutated(value[key], data)
    return value


def spans(length):
    ends = st.lists(st.integers(0, length), min_size=2, max_size=2, unique=True)
    return ends.map(lambda pair: slice(*sorted(pair)))
