"""Inputs that are nearly right, which reach deeper into a parser than noise does."""

import copy
import json

from hypothesis import strategies as st

_JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner, max_size=3),
    max_leaves=4,
)


@st.composite
def damaged(draw, data):
    for _ in range(draw(st.integers(1, 3))):
        start = draw(st.integers(0, len(data)))
        patch = draw(
            st.binary(max_size=4)
            | st.sampled_from([b"[", b"{", b":", b",", b"-", b'"', b"\n", b"*a", b"nan", b"9" * 30])
        )
        data = data[:start] + patch + data[start + draw(st.integers(0, 8)) :]
    return data


def _places(value):
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from _places(value[key])


@st.composite
def json_values(draw, document):
    """The document as JSON, with one of its values replaced."""
    changed = copy.deepcopy(document)
    places = list(_places(changed))
    holder, key = places[draw(st.integers(0, len(places) - 1))]
    holder[key] = draw(_JSON)
    return json.dumps(changed).encode()
