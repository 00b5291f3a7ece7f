"""Whatever a row holds, it becomes a sound example or gets a reason, and never an exception."""

from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from framework.data.cache.store import Block, SourceSummary
from framework.data.rows.shapes import KNOWN_COLUMNS
from framework.data.tokenize.lengths import sequence_length
from tests.data.stand_ins import encoder
from tests.data.vocabularies import Model, template

TEXT = st.lists(st.sampled_from(["", "Q", " is", "\n", "<think>", "</think>", "<|im_end|>", "[", "1"]), max_size=4).map(
    "".join
)
ANYTHING = st.recursive(
    st.none() | st.booleans() | st.integers(-1, 3) | st.floats() | TEXT,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(["name", "type", "text"]), inner),
    max_leaves=4,
)
CALL = st.fixed_dictionaries({"name": TEXT}, optional={"arguments": ANYTHING})
MESSAGE = st.fixed_dictionaries(
    {"role": st.sampled_from(["user", "assistant", "assistant", "system", "tool"]), "content": TEXT | TEXT | ANYTHING},
    optional={"weight": st.booleans(), "thinking": TEXT, "tool_calls": st.lists(CALL, max_size=2)},
)
VALUE = TEXT | st.lists(MESSAGE, min_size=1, max_size=4) | st.lists(st.integers(0, 1), max_size=3) | ANYTHING
SHAPES = [
    *(["text"], ["messages"], ["prompt", "completion"], ["chosen", "rejected"], ["prompt", "chosen", "rejected"]),
    *(["instruction", "history", "output"], ["input_ids", "labels"], ["prompt_ids", "chosen_ids", "rejected_ids"]),
]
ROW = st.builds(
    lambda extra, shaped: {"label": True} | extra | shaped,
    st.dictionaries(st.sampled_from([*sorted(KNOWN_COLUMNS), "chat_template_kwargs"]), VALUE, max_size=1),
    st.sampled_from(SHAPES).flatmap(lambda names: st.fixed_dictionaries(dict.fromkeys(names, VALUE))),
)


def test_any_row_becomes_a_sound_example_or_has_a_reason(tmp_path):
    encode = encoder(Model(tmp_path, chat_template=template("qwen3")).vocabulary, "labelled", 60, "truncate")

    @settings(max_examples=150, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck))
    @given(ROW)
    def check(row):
        outcome = encode(row)
        (example,) = outcome.examples or [None]
        assert [example, outcome.dropped, outcome.bad].count(None) == 2
        if example is not None:
            assert 1 <= len(example.prompt) <= sequence_length(example) <= 60
            assert all(side.trained[-1] for side in example.continuations)
            assert len(example.continuations) in (1, 2)
            assert all(side.label is not None for side in example.continuations)
            Block(tmp_path, SourceSummary(""), 0).add(example, outcome.prompt_key)

    check()
