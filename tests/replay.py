"""Answers a back end's commands with what a real server once replied to the same commands."""

import json
import os
import pwd
from contextlib import contextmanager
from unittest import mock

from mpicluster.batch import runner

USER = pwd.struct_passwd(("ada", "x", 4242, 4242, "", "/home/ada", "/bin/bash"))


class Recording:
    def __init__(self, path):
        data = json.loads(path.read_text(encoding="utf-8"))
        #: Each job by what happens to it, and each scene's commands with their replies.
        self.ids, self.scenes, self.samples = data["ids"], data["scenes"], data["samples"]

    @contextmanager
    def playing(self, scene):
        """Exactly the scene's commands must be run. Gives the last word of the first."""
        left = list(self.scenes[scene])

        def run(command, **_):
            assert left, f"{command} is one command too many"
            call = left.pop(0)
            assert list(command) == call["argv"]
            return _reply(call)

        with (
            mock.patch.object(runner, "run", run),
            mock.patch.object(os, "getuid", lambda: USER.pw_uid),
            mock.patch.object(pwd, "getpwuid", lambda _: USER),
        ):
            yield left[0]["argv"][-1]
        assert not left

    def sample(self, case):
        """A reply to a command that was typed by hand."""
        return _reply(self.samples[case])


def _reply(call):
    return runner.Reply(call["exit"], call["stdout"], call["stderr"])


def answering(reply):
    """Every command gets this reply."""
    return mock.patch.object(runner, "run", lambda *_, **__: reply)
