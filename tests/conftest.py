"""Fixtures and policy for the whole suite. The helpers themselves are in support/."""

import os

import pytest

# One thread each: the models are tiny, and a process with an OpenMP pool cannot fork its ranks.
os.environ["OMP_NUM_THREADS"] = "1"
os.environ["MKL_NUM_THREADS"] = "1"
os.environ["TOKENIZERS_PARALLELISM"] = "false"
os.environ.setdefault("DS_ACCELERATOR", "cpu")

pytest.register_assert_rewrite("support")

from support.megatron_lm import running_megatron  # noqa: E402
from support.mounts import Ckptfs  # noqa: E402

IN_CI = os.environ.get("CI") == "true"


@pytest.fixture
def ckptfs(tmp_path_factory):
    """The binary, with a cache folder of this test's own. What it mounted is unmounted afterwards."""
    with Ckptfs(tmp_path_factory.mktemp("ckptfs")) as program:
        yield program


@pytest.fixture(scope="module")
def module_ckptfs(tmp_path_factory):
    """The same, for a mount that the tests of one module share."""
    with Ckptfs(tmp_path_factory.mktemp("ckptfs")) as program:
        yield program


@pytest.fixture(scope="session")
def megatron(tmp_path_factory):
    with running_megatron(tmp_path_factory.mktemp("megatron") / "log") as job:
        yield job


def forbid_skip(report):
    if IN_CI and report.skipped:
        report.outcome = "failed"
        report.longrepr = f"in CI only a test marked gpu may skip or xfail: {report.longrepr}"
        vars(report).pop("wasxfail", None)
    return report


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport(item):
    report = yield
    return report if item.get_closest_marker("gpu") else forbid_skip(report)


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_make_collect_report():
    return forbid_skip((yield))
