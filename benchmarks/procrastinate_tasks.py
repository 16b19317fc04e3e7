import json
import os

import procrastinate

from benchmarks import bodies

_DATABASE = json.loads(os.environ["RETRYKIT_TEST_SITE"])["database"]
app = procrastinate.App(
    connector=procrastinate.PsycopgConnector(
        conninfo="host={HOST} port={PORT} user={USER} dbname={NAME}".format(**_DATABASE)
    )
)


@app.task(name="work")
def work(failures: int) -> None:
    bodies.fail_then_succeed(0, failures)


@app.task(name="fresh")
def fresh() -> None:
    bodies.note_start()
