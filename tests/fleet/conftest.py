from click.testing import CliRunner

from celery_retrykit.cli import retrykit


def run(*words):
    result = CliRunner().invoke(retrykit, words)
    return result.exit_code, result.output
