"""A million rows and a million parked jobs, which the database makes as copies of one real job of each kind.

They have 50 causes in 10 tasks, for 19 partners, over 30 days. Each has its own order number, email address and id.
"""

import logging
from contextlib import contextmanager
from decimal import Decimal

from django.db import connection

from celery_retrykit.messages.compose import compose
from celery_retrykit.stores.index import DIGITS, id_facet, term_of
from celery_retrykit.stores.waits import Wait
from celery_retrykit.waiting.parking import park
from django_retrykit.models import FailedJob, ParkedJob, ParkedTerm, RowTerm
from tests.project import tasks

ORDER, EMAIL, ID = "9999999", "customer9999999@example.test", "abcdef01-model"


class Sql:
    """What the two databases spell differently. `i` is the number of the copy."""

    def __init__(self, size):
        self.is_postgresql = connection.vendor == "postgresql"
        self.copies = (
            f"generate_series(1, {size}) i"
            if self.is_postgresql
            else f"(SELECT seq i FROM seq_1_to_{size}) s"
        )
        self.id = "md5(concat(i))"
        self.email = "concat('customer', i, '@example.test')"
        self.ago = (
            f"now() - ({size} - i) * interval '{2.5e6 / size} s'"
            if self.is_postgresql
            else f"utc_timestamp(6) - INTERVAL ({size} - i) * {2.5e6 / size} SECOND"
        )

    def digest(self, *parts):
        quoted = ", ', ', ".join(f"chr(39), {part}, chr(39)" for part in parts)
        text = f"concat('(', {quoted}, '{',' * (len(parts) == 1)})')"
        return (
            f"encode(sha256(convert_to({text}, 'UTF8')), 'hex')"
            if self.is_postgresql
            else f"sha2({text}, 256)"
        )

    def term(self, text):
        return f"concat(left({self.digest(text)}, 12), left({self.digest(text)}, 3))"

    def number(self, digits):
        return (
            f"('x' || lpad({digits}, 16, '0'))::bit(64)::bigint"
            if self.is_postgresql
            else f"conv({digits}, 16, 10)"
        )

    def own_terms(self):
        """The digits of the model's terms that differ in each copy."""
        facets = {
            id_facet(ID[:n]): f"left({self.digest(repr('id'), f'left({self.id}, {n})')}, 15)" for n in (4, 8)
        }
        return {term_of(ORDER): self.term("i"), term_of(EMAIL): self.term(self.email), **facets}


def execute(statement):
    with connection.cursor() as cursor:
        cursor.execute(statement)


@contextmanager
def without_indexes(model):
    indexes = [(index.name, index) for index in model._meta.indexes]
    with connection.schema_editor() as editor:
        for _, index in indexes:
            editor.remove_index(model, index)
    yield
    with connection.schema_editor() as editor:
        for _, index in indexes:
            editor.add_index(model, index)


def copy(model, sql, own):
    quote, table = connection.ops.quote_name, model._meta.db_table
    columns = [field.column for field in model._meta.fields]
    values = [own.get(column, f"m.{quote(column)}") for column in columns]
    select = f"SELECT {', '.join(values)} FROM {table} m, {sql.copies}"
    with without_indexes(model):
        execute(f"INSERT INTO {table} ({', '.join(map(quote, columns))}) {select}")


def copy_terms(model, sql, owner, terms):
    """`terms` has the digits of each, and for a row its path."""
    own = sql.own_terms()
    each = " UNION ALL ".join(f"SELECT {n} n" for n in range(len(terms)))
    digits = " ".join(
        f"WHEN {n} THEN {sql.number(own[term[:DIGITS]]) if term[:DIGITS] in own else int(term[:DIGITS], 16)}"
        for n, term in enumerate(terms)
    )
    paths = " ".join(f"WHEN {n} THEN '{term[DIGITS:]}'" for n, term in enumerate(terms))
    column, path = ("path, ", f"CASE n {paths} END, ") if model is RowTerm else ("", "")
    join = "CROSS JOIN" if sql.is_postgresql else "STRAIGHT_JOIN"
    with without_indexes(model):
        execute(
            f"INSERT INTO {model._meta.db_table} ({owner}, {column}digits) "
            f"SELECT i + 1, {path}CASE n {digits} END FROM {sql.copies} {join} ({each}) t"
        )


def fill(runtime, size, with_parked=True, is_bare=False):
    """Bare rows have no message, traceback, history or search terms, which leaves room for ten million."""
    sql, arguments = (
        Sql(size),
        {"order_id": int(ORDER), "customer": {"email": EMAIL}, "amount": Decimal("19.90")},
    )
    if sql.is_postgresql:
        execute("SET maintenance_work_mem = '1GB'")
    logging.disable(logging.ERROR)
    tasks.step.apply((arguments, "bench", [f"fail:503 Service Unavailable for order {ORDER}"]), task_id=ID)
    logging.disable(logging.NOTSET)
    _fill_rows(sql, is_bare)
    envelope = compose(tasks.step, ID, (arguments, "bench", ["ok"]), {})
    header = runtime.codec.load(bytes(FailedJob.objects.get(task_id=ID).message)).header()
    park(runtime, runtime.database.parking, envelope.with_headers(header), Wait(2**32))
    if with_parked:
        _fill_parked(sql, runtime.database.parking)
    tables = (model._meta.db_table for model in (FailedJob, RowTerm, ParkedJob, ParkedTerm))
    execute("VACUUM ANALYZE" if sql.is_postgresql else f"ANALYZE TABLE {', '.join(tables)}")


def _fill_rows(sql, is_bare):
    terms = [f"{digits:015x}{path}" for digits, path in RowTerm.objects.values_list("digits", "path")]
    trigrams = []
    if sql.is_postgresql:
        with connection.cursor() as cursor:
            cursor.execute("SELECT indexdef FROM pg_indexes WHERE indexname = 'retrykit_search'")
            trigrams = cursor.fetchone()
        execute("DROP INDEX retrykit_search")
    own = {
        "id": "i + 1",
        "job_id": "lpad(concat(i), 32, '0')",
        "task_id": sql.id,
        "task_name": "concat('shop.task', mod(i, 10))",
        "status": "CASE WHEN mod(i, 10) = 0 THEN 'resolved' ELSE 'failed' END",
        "exception_type": "concat('partner.Error', mod(i, 50))",
        "exception_message": f"replace(exception_message, '{ORDER}', concat(i))",
        "preview": f"replace(preview, '{ORDER}', concat(i))",
        "fingerprint": "md5(concat(mod(i, 50)))",
        "part": "concat('partner', mod(i, 19))",
        "workflow": "NULL",  # or all would be members of one
        "failed_at": sql.ago,
        "changed_at": sql.ago,
    }
    if is_bare:
        bare = {"task_id": own["job_id"], "message": "''", "traceback": "''", "history": "'[]'"}
        return copy(FailedJob, sql, own | bare)
    copy(FailedJob, sql, own)
    for definition in trigrams:
        execute(definition)
    return copy_terms(RowTerm, sql, "job_id", terms)


def _fill_parked(sql, store):
    about = f"replace(about, '{ORDER}', concat(i))"
    for digits, own in sql.own_terms().items():
        about = f"replace({about}, '{digits}', {own})"
    terms = list({term[:DIGITS] for term in next(store.waiting()).about.terms})
    key = f"concat(left({sql.digest(sql.id)}, 16), '.', {sql.id}, '.0')"
    copy(ParkedJob, sql, {"key": key, "task_id": sql.id, "due": "due + i", "about": about, "number": "i + 1"})
    copy_terms(ParkedTerm, sql, "job", terms)
