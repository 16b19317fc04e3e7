"""The one place that tells an outage of a server, which will pass, from its refusal of one request, which will not.

After an outage, the job's write is tried again later. After a refusal, the job gets a row. What a task's body
raises is the job's own error, and goes to its policy whatever it is.
"""

import sqlite3

import amqp.exceptions
import kombu.exceptions
import redis

_UNREACHABLE = (
    OSError,
    redis.ConnectionError,
    redis.TimeoutError,
    amqp.exceptions.ConnectionError,
    kombu.exceptions.OperationalError,
)
# A script's or a pipeline's error has the server's words inside it, under a class that says nothing.
_REDIS_READ_ONLY = ("READONLY", "read only replica", "UNBLOCKED", "MASTERDOWN", "MOVED ")
# Of a cluster: the slot has moved, is being moved, or has no primary. Newer clients put the class in place of the word.
_CLUSTER_ERRORS = (
    redis.exceptions.AskError,
    redis.exceptions.TryAgainError,
    redis.exceptions.ClusterDownError,
)
_REDIS_SICK = (
    "OOM ",
    "maxmemory",
    "MISCONF",
    "LOADING",
    "BUSY ",
    "NOREPLICAS",
    "ASK ",
    "TRYAGAIN",
    "CLUSTERDOWN",
    *_REDIS_READ_ONLY,
)
# Connection, read-only transaction, sign-in, deadlock, resources, lock, shutdown or timeout, and I/O.
_POSTGRESQL_OUTAGES = ("08", "25006", "28", "40", "53", "55", "57", "58")
# The client's own errors, from 2000 to 2999, are about its connection.
_MYSQL_OUTAGES = {
    *(1021, 1114),  # a full disk or table
    *(1037, 1038, 1041, 1135),  # no memory, or no thread, left
    *(1040, 1203, 1226),  # too many connections, for the server or for the user; or a user's hourly limit
    *(1045, 1129),  # sign-in, or a blocked host
    *(1205, 1213),  # a lock or a deadlock
    *(1290, 1792, 1836),  # read-only
    *(1053, 1317, 1927),  # a shutdown, or killed
    *(1969, 3024, 4031),  # timeouts
}
_SQLITE_OUTAGES = ("BUSY", "LOCKED", "FULL", "IOERR", "CANTOPEN", "READONLY", "NOMEM")


def is_outage(error: BaseException) -> bool:
    if isinstance(error, _UNREACHABLE + _CLUSTER_ERRORS):
        return True
    if isinstance(error, redis.ResponseError):
        return any(words in str(error) for words in _REDIS_SICK)
    cause = error.__cause__ or error  # Django wraps the error of the database's driver
    if isinstance(cause, sqlite3.Error):
        return getattr(cause, "sqlite_errorname", "").removeprefix("SQLITE_").startswith(_SQLITE_OUTAGES)
    if state := getattr(cause, "pgcode", None) or getattr(getattr(cause, "diag", None), "sqlstate", None):
        return str(state).startswith(_POSTGRESQL_OUTAGES)
    if type(error).__name__ == "OperationalError" and cause.args and isinstance(code := cause.args[0], int):
        return code in _MYSQL_OUTAGES or 2000 <= code < 3000
    return type(error).__name__ in ("OperationalError", "InterfaceError")


def is_from_a_replica(error: BaseException) -> bool:
    """The server is no longer the primary, so a new connection may reach the one that is."""
    return isinstance(error, redis.exceptions.MovedError) or (
        isinstance(error, redis.ResponseError) and any(words in str(error) for words in _REDIS_READ_ONLY)
    )
