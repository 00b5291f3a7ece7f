"""The commands that install extras."""

import shlex

import pytest

from framework.system.libraries import install_command


@pytest.mark.parametrize("extra", ["flash-attn", "ring-flash-attn"])
def test_flash_attn_2_is_built_against_a_torch_whose_headers_it_can_compile(extra):
    assert {"--no-build-isolation", "torch<2.14"} <= set(shlex.split(install_command(extra)))


@pytest.mark.parametrize(("extra", "package"), [("flash-attn-4", "flash-attn-4"), ("fla", "fla-core")])
def test_an_extra_that_compiles_nothing_is_a_plain_install(extra, package):
    _, _, requirement = shlex.split(install_command(extra))
    assert requirement.startswith(package)
