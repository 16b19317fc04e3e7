"""Follows a page of the manual as its reader would: adds each example to its file, and types each command."""

import os
import re
import signal
import subprocess
from contextlib import suppress
from uuid import uuid4

from tests.support.needs import until

#: A command with one of these runs until Ctrl-C.
_GOES_ON = (" worker", "retrykit console", "http.server")


class Reader:
    def __init__(self, folder, env, replacements):
        """`replacements` has the addresses and paths that are different here."""
        self.folder, self.env, self.replacements = folder, env, replacements
        self.running = []

    def follow(self, page):
        text = page.read_text()
        for old, new in self.replacements.items():
            text = text.replace(old, new)
        for prose, language, block in re.findall(r"(.*?)```(\w+)\n(.*?)```", text, re.S):
            if "Ctrl-C" in prose:
                self.interrupt_all()
            if language == "python":
                with open(self.folder / block.split()[1], "a") as file:
                    file.write(block)
            for command, output in re.findall(r"^\$ (.*)\n((?:[^$].*\n)*)", block, re.M):
                self.type(command, output)

    def type(self, command, expected):
        """In the expected output, "..." stands for any text. A listing is asked for until it shows that."""
        pattern = ".*".join(r"\s+".join(map(re.escape, part.split())) for part in expected.split("..."))
        log = self.folder / f"{uuid4().hex}.log"

        def start():
            with open(log, "wb") as file:
                return subprocess.Popen(
                    command,
                    shell=True,
                    cwd=self.folder,
                    env=self.env,
                    stdout=file,
                    stderr=file,
                    start_new_session=True,
                )

        def has_printed():
            return re.search(pattern, log.read_text(), re.S)

        if any(words in command for words in _GOES_ON):
            self.running.append(start())
            until(has_printed, 60, log.read_text)
        elif expected:
            until(lambda: start().wait(120) == 0 and has_printed(), 60, log.read_text)
        else:
            assert start().wait(300) == 0, log.read_text()

    def interrupt_all(self):
        while self.running:
            process = self.running.pop()
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
