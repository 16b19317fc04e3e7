"""The manual's examples run, and its links lead somewhere."""

import re
import shlex

import pytest

import celery_retrykit
from celery_retrykit import RetryPolicy
from celery_retrykit.cli import retrykit
from celery_retrykit.settings import Settings
from celery_retrykit.worker.patches import PATCHES
from tests.support.site import ROOT

PAGES = sorted((ROOT / "docs").rglob("*.md"))
#: Other tests run these, each in a project of its own.
RUN_ELSEWHERE = ("tutorial", "run-without-django", "test-your-tasks")

# Runs a page's examples in turn, as one module of a Django project. A RETRYKIT that one assigns takes effect.
RUNNER = """
import sys, django
django.setup()
import tests.project.app
from celery_retrykit.diagnosis.checks import problems
from django.conf import settings
for _example in sys.argv[1:]:
    exec(_example)
    settings.RETRYKIT = globals().get("RETRYKIT", {})
    assert problems(tests.project.app.app) == [], problems(tests.project.app.app)
"""


def examples(page):
    return re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)


@pytest.mark.parametrize(
    "page", [p for p in PAGES if examples(p) and p.stem not in RUN_ELSEWHERE], ids=lambda p: p.stem
)
@pytest.mark.slow
def test_the_examples_run(make_site, page):
    with make_site() as site:
        runner = site.spawn("-c", RUNNER, *examples(page))
        assert runner.process.wait(60) == 0, runner.log()


@pytest.mark.slow
def test_the_examples_of_tests_pass_in_a_project(make_site, tmp_path):
    path = tmp_path / "test_deliver.py"
    path.write_text(
        "\n".join(["import tests.project.app", *examples(ROOT / "docs/how-to/test-your-tasks.md")])
    )
    with make_site("memory://") as site:
        runner = site.spawn("-m", "pytest", "-c", "pyproject.toml", "-p", "no:cacheprovider", path)
        assert (runner.process.wait(120), "2 passed" in runner.log()) == (0, True), runner.log()


@pytest.mark.parametrize("page", PAGES, ids=lambda p: p.stem)
def test_each_command_that_is_shown_has_those_options(page):
    for line in re.findall(r"^\$ .*(?:manage.py|-A \w+) retrykit ([^\"#\n]*)", page.read_text(), re.M):
        name, *words = shlex.split(line)
        assert {word for word in words if word.startswith("-")} <= {
            option for each in retrykit.commands[name].params for option in each.opts
        }


@pytest.mark.parametrize("page", [ROOT / "README.md", ROOT / "CHANGELOG.md", *PAGES], ids=lambda p: p.stem)
def test_the_links(page):
    for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            assert anchor in [
                re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-")
                for title in re.findall(r"^#+ (.*)", target.read_text(), re.M)
            ]


def missing(names, page, form):
    text = (ROOT / "docs/reference" / page).read_text()
    return [name for name in names if not re.search(form.format(re.escape(name)), text, re.M)]


def test_each_field_setting_command_and_patch_has_a_line_in_its_table():
    first_column = r"^\| (`[^`|]*`, )*`{}[` ]"
    assert missing(RetryPolicy.model_fields, "policies.md", first_column) == []
    assert missing(Settings.model_fields, "settings.md", first_column) == []
    assert missing(retrykit.commands, "commands.md", first_column) == []
    assert missing([patch.name for patch in PATCHES], "deployment.md", first_column) == []
    assert missing(["attempts", "retry"], "policies.md", first_column) == ["attempts", "retry"]


def test_each_public_name_is_in_the_manual_as_code():
    code = " ".join(re.findall(r"```.*?```|`[^`]+`", "".join(page.read_text() for page in PAGES), re.DOTALL))
    assert set(celery_retrykit.__all__) - set(re.findall(r"\w+", code)) == set()
