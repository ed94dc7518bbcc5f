"""Every task and DataModule under a plain Trainer. tests/reference/contract.py holds the checks."""

import json

import pytest

from tests.reference.contract import CHECKS, TASK_NAMES, Case, write_data
from tests.reference.training import launch


@pytest.fixture(scope="module")
def data_directory(tmp_path_factory):
    return write_data(tmp_path_factory.mktemp("contract"))


@pytest.mark.parametrize("check_name", CHECKS)
@pytest.mark.parametrize("task_name", TASK_NAMES)
def test_contract_on_one_process(task_name, check_name, data_directory, tmp_path):
    CHECKS[check_name](Case(task_name, data_directory, tmp_path))


def test_contract_on_two_processes(data_directory, tmp_path):
    launch([["-m", "tests.reference.contract", str(data_directory), str(tmp_path)]], tmp_path)
    assert len(json.loads((tmp_path / "passed.json").read_text())) == len(CHECKS) * len(TASK_NAMES)
