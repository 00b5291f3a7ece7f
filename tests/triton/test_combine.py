"""Our kernel that merges and sums partial results."""

import os
import subprocess
import sys
from unittest import mock

import pytest
import torch

from framework.parallel.kernels import totals, triton_combine
from framework.parallel.kernels.base import Scoring
from framework.parallel.kernels.flash import TorchVarlen
from framework.parallel.layout import zigzag
from tests.parallel import dense, doubles
from tests.parallel.test_kernels import by_blocks
from tests.parallel.test_totals import equals_its_plain_twin


def test_the_kernel_equals_its_plain_twin():
    equals_its_plain_twin(triton_combine.combine, "cpu")


@pytest.mark.parametrize("with_sinks", [False, True])
def test_attention_through_it_equals_dense_attention(with_sinks):
    forest, scoring = dense.with_pictures(dense.random_forest(3)), Scoring(0.4, 11, both_ways=True)
    tensors, kernel = dense.inputs(forest), mock.Mock(wraps=totals.fused_combine(torch.device("cpu")))
    with doubles.aten_flash_attention(), mock.patch.object(totals, "plain_combine", kernel):
        actual = by_blocks(TorchVarlen(), forest, tensors, scoring, zigzag, 2, with_sinks)
    assert kernel.called
    dense.assert_near(actual, dense.attention(forest, tensors, scoring, with_sinks), 2e-6)


def test_it_compiles_for_hopper_and_only_once_for_packs_of_any_size(tmp_path):
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    subprocess.run([sys.executable, "-m", "tests.triton.compiled"], env=environment, check=True)
