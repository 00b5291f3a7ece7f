"""The options that are not compared with TRL, against the reference's reading of their papers.

One rank is enough, since losses never see ranks; `tests/drawn` has the layouts. A step still has several
packs, so that a loss which averages over its own pack fails.
"""

import pytest

from tests.parity import check

OPTIONS = {
    "dpo": {"beta": 0.3, "label_smoothing": 0.2, "rpo_alpha": 0.7},
    "ipo": {"beta": 2.0},
    "rloo": {"beta": 0.2, "epsilon": 0.6, "epsilon_high": 2.0, "normalize_advantages": True},
}


@pytest.mark.slow
@pytest.mark.parametrize("algo", OPTIONS)
def test_options_given_on_the_command_line_mean_what_the_papers_say(ranks, llama, tmp_path, algo):
    check(ranks(1), llama, tmp_path, algo, "train.micro_tokens=20", OPTIONS[algo])
