"""Servers of our own, on loopback and a free port, which a test may stop, kill and start again."""

import json
import os
import pwd
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path
from uuid import uuid4

import kombu
import psutil
import psycopg
import pymysql
import redis

from tests.support.needs import free_port, from_conda_forge, program, until


def kill_tree(process):
    """Kill a process that we started, with all its children, as a power cut would."""
    with suppress(psutil.NoSuchProcess):
        parent = psutil.Process(process.pid)
        parent.suspend()
        until(lambda: _has_status(parent, psutil.STATUS_STOPPED))  # until then it can still fork
        for victim in (victims := [*parent.children(recursive=True), parent]):
            with suppress(psutil.NoSuchProcess):
                victim.kill()
        until(lambda: all(_has_status(victim) for victim in victims))
    process.wait()


def _has_status(process, *statuses):
    """Or has died."""
    try:
        return process.status() in (psutil.STATUS_ZOMBIE, *statuses)
    except psutil.NoSuchProcess:
        return True


class Server:
    stop_signal = signal.SIGTERM
    user = None

    def __init__(self):
        self.port = free_port()
        self.folder = Path(tempfile.mkdtemp(prefix="retrykit-"))
        self.process = None

    def __enter__(self):
        try:
            self.prepare()
            self.start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self.stop()
        shutil.rmtree(self.folder, ignore_errors=True)

    def prepare(self):
        pass

    def environment(self):
        return {}

    def spawn(self, command):
        with open(self.folder / "log", "ab") as log:
            env = os.environ | self.environment()
            return subprocess.Popen(command, stdout=log, stderr=log, cwd=self.folder, user=self.user, env=env)

    def start(self):
        if self.process is None:
            self.process = self.spawn(self.command())
            until(self._answers, 120, self.log)

    def stop(self):
        if self.process:
            self.process.send_signal(self.stop_signal)
            with suppress(subprocess.TimeoutExpired):
                self.process.wait(30)
            self.kill()

    def kill(self):
        if self.process.poll() is None:
            kill_tree(self.process)
        self.process = None

    @contextmanager
    def frozen(self):
        """The server keeps its connections, and answers nothing."""
        main = psutil.Process(self.process.pid)
        main.suspend()
        family = [main, *main.children(recursive=True)]
        try:
            for member in family:
                with suppress(psutil.NoSuchProcess):
                    member.suspend()
            yield
        finally:
            for member in reversed(family):
                with suppress(psutil.NoSuchProcess):
                    member.resume()

    def hand_over(self):
        """Forget the server's processes, and return their ids for whoever is to stop them."""
        names = [name for name, value in vars(self).items() if isinstance(value, subprocess.Popen)]
        return [vars(self).pop(name).pid for name in names]

    def log(self):
        return (self.folder / "log").read_text(errors="replace")[-3000:]

    def _answers(self):
        assert self.process.poll() is None, self.log()
        with suppress(Exception):
            self.ping()
            return True
        return False


class Redis(Server):
    def __init__(self, *options):
        super().__init__()
        self.options = options or ("--appendonly", "yes")
        self.url = f"redis://127.0.0.1:{self.port}/0"
        self.client = redis.Redis(port=self.port, retry=None)

    def command(self):
        server = program(os.environ.get("RETRYKIT_TEST_REDIS", "redis-server"))
        return [server, "--bind", "127.0.0.1", "--port", str(self.port), "--save", "", *self.options]

    def ping(self):
        self.client.ping()

    def kill_once_copied(self):
        """Kill a primary when its replica has all that it has. No client can save a write that it lacks."""
        self.client.execute_command("CLIENT PAUSE", 5000, "WRITE")

        def is_copied():
            info = self.client.info("replication")
            return info["slave0"]["offset"] == info["master_repl_offset"]

        until(is_copied)
        self.kill()

    @contextmanager
    def full(self):
        self.client.config_set("maxmemory", 1)
        try:
            yield
        finally:
            self.client.config_set("maxmemory", 0)

    @contextmanager
    def demoted(self):
        """A replica, of a primary that is not there."""
        self.client.replicaof("127.0.0.1", free_port())
        try:
            yield
        finally:
            self.client.replicaof("NO", "ONE")


class Moto(Server):
    """Amazon SQS, as moto's server imitates it."""

    def __init__(self):
        super().__init__()
        self.url = f"sqs://key:secret@127.0.0.1:{self.port}"

    def command(self):
        return [
            sys.executable,
            "-P",
            str(Path(__file__).with_name("moto_server.py")),
            "-H",
            "127.0.0.1",
            "-p",
            str(self.port),
        ]

    def client(self):
        import boto3

        keys = {"aws_access_key_id": "key", "aws_secret_access_key": "secret"}
        return boto3.client("sqs", "us-east-1", endpoint_url=f"http://127.0.0.1:{self.port}", **keys)

    def ping(self):
        socket.create_connection(("127.0.0.1", self.port)).close()

    @staticmethod
    def options(**more):

        return {
            "is_secure": False,
            "region": "us-east-1",
            "wait_time_seconds": 1,
            "polling_interval": 0.02,
            **more,
        }


class RabbitMQ(Server):
    """The installed one, or conda-forge's build of the major version that RETRYKIT_TEST_RABBITMQ names."""

    version = os.environ.get("RETRYKIT_TEST_RABBITMQ")

    def __init__(self):
        version = self.version
        self.programs = version and from_conda_forge(f"rabbitmq-{version}", f"rabbitmq-server={version}")
        super().__init__()
        self.epmd_port, self.node_port, self.epmd = free_port(), free_port(), None

    @property
    def url(self):
        """Each process of a test run has a virtual host of its own."""
        return f"amqp://guest:guest@127.0.0.1:{self.port}/{os.environ.get('PYTEST_XDIST_WORKER', '/')}"

    def prepare(self):
        (self.folder / "plugins").write_text("[].")
        hosts = [
            "/",
            *(f"gw{number}" for number in range(int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", 0)))),
        ]
        everything = {"user": "guest", "configure": ".*", "write": ".*", "read": ".*"}
        definitions = {
            "users": [{"name": "guest", "password": "guest", "tags": "administrator"}],
            "vhosts": [{"name": host} for host in hosts],
        }
        definitions["permissions"] = [everything | {"vhost": host["name"]} for host in definitions["vhosts"]]
        (self.folder / "definitions.json").write_text(json.dumps(definitions))
        (self.folder / "rabbitmq.conf").write_text(
            f"listeners.tcp.1 = 127.0.0.1:{self.port}\nload_definitions = {self.folder}/definitions.json\n"
        )
        self.epmd = self.spawn([self.program("epmd"), "-port", str(self.epmd_port), "-address", "127.0.0.1"])

    def __exit__(self, *_):
        super().__exit__()
        if self.epmd:
            kill_tree(self.epmd)

    def program(self, name):
        return str(self.programs / name) if self.programs else program(name)

    def environment(self):
        return {
            "PATH": f"{self.programs}{os.pathsep}" * bool(self.programs)
            + os.environ["PATH"],  # for its Erlang
            "HOME": str(self.folder),
            "ERL_EPMD_PORT": str(self.epmd_port),
            "RABBITMQ_NODENAME": f"test{self.port}@localhost",
            "RABBITMQ_DIST_PORT": str(self.node_port),
            "RABBITMQ_CONF_ENV_FILE": str(self.folder / "none"),
            "RABBITMQ_CONFIG_FILE": str(self.folder / "rabbitmq.conf"),
            "RABBITMQ_ENABLED_PLUGINS_FILE": str(self.folder / "plugins"),
            "RABBITMQ_MNESIA_BASE": str(self.folder / "data"),
            "RABBITMQ_LOG_BASE": str(self.folder / "logs"),
            "RABBITMQ_SERVER_ADDITIONAL_ERL_ARGS": "+S 1 +sbwt none -kernel inet_dist_use_interface {127,0,0,1}",
        }

    def command(self):
        return [self.program("rabbitmq-server")]

    @contextmanager
    def alarmed(self):
        """Short of memory, so that it reads no more from a connection that publishes."""
        try:
            self.control("set_vm_memory_high_watermark", "0.000001")
            yield
        finally:
            self.control("set_vm_memory_high_watermark", "0.4")

    def control(self, *words):
        command = [self.program("rabbitmqctl"), "-n", self.environment()["RABBITMQ_NODENAME"]]
        env = os.environ | self.environment() | {"RABBITMQ_CTL_DIST_PORT_MIN": (port := str(free_port()))}
        env["RABBITMQ_CTL_DIST_PORT_MAX"] = port
        subprocess.run([*command, *words], env=env, check=True, capture_output=True)

    def ping(self):
        with kombu.Connection(self.url) as connection:
            connection.connect()


class RabbitMQ4(RabbitMQ):
    version = "4"


class PostgreSQL(Server):
    stop_signal = signal.SIGINT

    def prepare(self):
        initdb = program("initdb")
        if os.geteuid() == 0:  # PostgreSQL refuses to run as root
            self.user = pwd.getpwnam("nobody").pw_uid
            os.chown(self.folder, self.user, -1)
        options = [
            "-D",
            "data",
            "-U",
            "postgres",
            "-A",
            "trust",
            "-E",
            "UTF8",
            "--locale=C.UTF-8",
            "--no-sync",
        ]
        assert self.spawn([initdb, *options]).wait() == 0, self.log()

    def command(self):
        return [program("postgres"), "-D", "data", "-h", "127.0.0.1", "-p", str(self.port), "-k", "", "-F"]

    def execute(self, sql):
        with psycopg.connect(
            host="127.0.0.1", port=self.port, user="postgres", autocommit=True
        ) as connection:
            connection.execute(sql)

    def ping(self):
        self.execute("SELECT 1")

    def database(self, like="template1"):
        name = f"t{uuid4().hex}"
        self.execute(f"CREATE DATABASE {name} TEMPLATE {like}")
        return {
            "ENGINE": "django.db.backends.postgresql",
            "NAME": name,
            "USER": "postgres",
            "HOST": "127.0.0.1",
            "PORT": self.port,
        }


class MariaDB(Server):
    def __init__(self, *options):
        super().__init__()
        self.options = options

    def _options(self):
        root = ["--user=root"] * (os.geteuid() == 0)
        return [
            "--no-defaults",
            f"--datadir={self.folder}/data",
            f"--tmpdir={self.folder}",
            "--innodb-log-file-size=32M",
            *root,
        ]

    def prepare(self):
        setup = [program("mariadb-install-db"), *self._options(), "--auth-root-authentication-method=normal"]
        assert self.spawn(setup).wait() == 0, self.log()

    def command(self):
        network = ["--bind-address=127.0.0.1", f"--port={self.port}", f"--socket={self.folder}/socket"]
        limits = ["--max-allowed-packet=2M", *self.options, "--innodb-flush-log-at-trx-commit=2"]
        return [program("mariadbd"), *self._options(), *network, *limits]

    def execute(self, sql):
        with pymysql.connect(host="127.0.0.1", port=self.port, user="root") as connection:
            connection.cursor().execute(sql)

    def ping(self):
        self.execute("SELECT 1")

    def database(self, charset="utf8mb4"):
        name = f"t{uuid4().hex}"
        self.execute(f"CREATE DATABASE {name} CHARACTER SET {charset}")
        return {
            "ENGINE": "django.db.backends.mysql",
            "NAME": name,
            "USER": "root",
            "HOST": "127.0.0.1",
            "PORT": self.port,
        }
