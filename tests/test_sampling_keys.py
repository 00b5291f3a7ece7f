"""`generation.top_k`, `min_p` and `stop`, from the command line to the config."""

import pytest

from framework.cli.compose import compose
from framework.errors import UserError


def test_stop_is_one_text_or_a_list_of_them_also_for_a_users_back_end():
    given = "generation.stop=['1.50',' a, b ','\n\n','${x}','答']"
    assert compose(["algo=grpo", given]).generation.stop_strings == ("1.50", " a, b ", "\n\n", "${x}", "答")
    own = compose(["generation=custom", "generation.name=mine", "+generation.top_k=5", "generation.stop='</answer>'"])
    assert (own.generation.top_k, own.generation.stop_strings) == (5, ("</answer>",))


@pytest.mark.parametrize(
    ("override", "reason"),
    [("stop=1.50", "is not text"), ("stop=['']", "would end every sample")],
)
def test_a_value_that_cannot_be_meant_is_refused(override, reason):
    with pytest.raises(UserError, match=f"generation.{override.partition('=')[0]}=.* is not allowed.*{reason}"):
        compose(["algo=grpo", f"generation.{override}"])
