import ast
import inspect
import subprocess
import sys

import pytest

from celery_retrykit import RetryPolicy, Rule
from tests.support.site import ROOT


@pytest.mark.slow
def test_a_users_file_passes_mypy_strict(tmp_path):
    options = ["--strict", "--config-file=", "--follow-imports=silent", f"--cache-dir={tmp_path}"]
    command = [sys.executable, "-m", "mypy", *options, "tests/shipping/typed_user.py"]
    checked = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert checked.returncode == 0, checked.stdout + checked.stderr


@pytest.mark.parametrize("cls", [RetryPolicy, Rule])
def test_the_typed_constructor_has_every_field(cls):
    nodes = ast.walk(ast.parse(inspect.getsource(cls)))
    (arguments,) = [node.args for node in nodes if getattr(node, "name", "") == "__init__"]
    assert [argument.arg for argument in arguments.args[1:] + arguments.kwonlyargs] == list(cls.model_fields)
