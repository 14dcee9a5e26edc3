"""Drive the ckptfs binary: commands, mounts, exports and refusals.

Options are keyword arguments: `mount(source, mp=4, dtype="bf16")` passes `-o mp=4,dtype=bf16`.
True gives a bare flag and None leaves the option out.
"""

import itertools
import json
import os
import pty
import subprocess
import time
from contextlib import ExitStack, suppress
from pathlib import Path

REPOSITORY = Path(__file__).resolve().parents[2]
BINARY = Path(os.environ.get("CKPTFS_BINARY", REPOSITORY / "build" / "ckptfs"))
PATIENCE = 120  # seconds; only a hang takes this long


def option_list(options):
    return ",".join(key if value is True else f"{key}={value}" for key, value in options.items() if value is not None)


def is_mounted(path):
    """Asks the kernel's table, so it also sees a mount whose daemon has died."""
    field = os.fsencode(path).replace(b" ", rb"\040")
    return any(line.split()[4] == field for line in Path("/proc/self/mountinfo").read_bytes().splitlines())


def listing(folder):
    """Every file below a folder, as sorted relative names."""
    return sorted(str(path.relative_to(folder)) for path in Path(folder).rglob("*") if not path.is_dir())


def contents(folder):
    """Every file below a folder, as {relative name: bytes}."""
    return {name: (Path(folder) / name).read_bytes() for name in listing(folder)}


class Refused(Exception):
    """The daemon exited instead of mounting."""

    def __init__(self, status, message):
        super().__init__(f"ckptfs exited with status {status}: {message}")
        self.status, self.message = status, message


class Mount:
    """A foreground daemon and its mount point. Use it as a path: `mount / "latest"`."""

    def __init__(self, command, path, log_path, env=None):
        self.path, self.log_path = path, log_path
        with log_path.open("wb") as log:
            self.daemon = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, env=env)
        self.stopped = False
        self._await_mount()

    def _await_mount(self):
        deadline = time.monotonic() + PATIENCE
        while not is_mounted(self.path):
            if self.daemon.poll() is not None:
                raise Refused(self.daemon.returncode, self.log())
            if time.monotonic() > deadline:
                self.kill()
                raise TimeoutError(f"ckptfs did not mount {self.path}: {self.log()}")
            time.sleep(0.002)

    def __fspath__(self):
        return str(self.path)

    __str__ = __fspath__

    def __truediv__(self, name):
        return self.path / name

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.unmount()

    def stats(self):
        return json.loads((self / ".ckptfs/stats.json").read_text())

    def errors(self):
        return (self / ".ckptfs/errors").read_text()

    def log(self):
        """What the daemon has printed so far."""
        return self.log_path.read_text(errors="replace")

    def unmount(self):
        """Unmounts, waits for the daemon to finish its work, and demands a clean exit."""
        if self.stopped:
            return
        try:
            if not self._detach():
                # A file is still open or mapped, which would keep the daemon waiting.
                self.daemon.terminate()
                self.daemon.wait(PATIENCE)
                assert self.daemon.returncode >= 0, f"ckptfs died of signal {-self.daemon.returncode}: {self.log()}"
            else:
                assert self.daemon.wait(PATIENCE) == 0, f"ckptfs exited with {self.daemon.returncode}: {self.log()}"
        finally:
            self.kill()

    def kill(self):
        """Ends the daemon as a crash would, and clears the mount point."""
        self.stopped = True
        self.daemon.kill()
        self.daemon.wait()
        self._detach("-z")

    def _detach(self, *flags):
        if is_mounted(self.path):
            subprocess.run(["fusermount3", "-u", "-q", *flags, self.path], check=False)
        return not is_mounted(self.path)


class Ckptfs(ExitStack):
    """The binary with a scratch folder. Its mounts and exports share `cache_dir`; leaving it unmounts them all."""

    def __init__(self, scratch):
        super().__init__()
        self.scratch = Path(scratch).resolve()
        self.cache_dir = self.scratch / "cache"
        self._serial = itertools.count()

    def options(self, **options):
        """The `-o` arguments for these options and the private cache."""
        return ["-o", option_list({"cache_dir": self.cache_dir, **options})]

    def run(self, *arguments, status=0, **how):
        """Runs `ckptfs ARGUMENTS` to its end and checks the exit status, unless that is None."""
        command = [BINARY, *map(str, arguments)]
        result = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=PATIENCE, **how)
        assert status in (None, result.returncode), f"exit status {result.returncode}: {result.stderr}"
        return result

    def run_on_terminal(self, *arguments, status=0):
        """The same with stdout and stderr on a terminal. Returns all that was sent to it."""
        screen, terminal = pty.openpty()
        shown = b""
        with subprocess.Popen([BINARY, *map(str, arguments)], stdout=terminal, stderr=terminal) as process:
            os.close(terminal)
            with suppress(OSError):  # the end of a terminal is EIO
                while data := os.read(screen, 4096):
                    shown += data
        os.close(screen)
        assert process.returncode == status, shown
        return shown.decode()

    def mount(self, source, *, at=None, env=None, **options):
        """Mounts until `unmount()`, the end of a `with` block or the end of the test. `env` adds variables."""
        serial = next(self._serial)
        path = Path(at).resolve() if at else self.scratch / f"mount{serial}"
        path.mkdir(parents=True, exist_ok=True)
        command = [BINARY, source, path, "-f", *self.options(**options)]
        return self.enter_context(Mount(command, path, self.scratch / f"mount{serial}.log", os.environ | (env or {})))

    def export(self, source, **options):
        """Exports into a new folder and returns it."""
        target = self.scratch / f"export{next(self._serial)}"
        self.run("export", source, target, *self.options(**options))
        return target

    def refuses(self, source, *words, status=1, **options):
        """Asserts that the mount is refused with a message that holds all `words`, and returns the message."""
        try:
            mount = self.mount(source, **options)
        except Refused as refusal:
            got, message = refusal.status, refusal.message
        else:
            raise AssertionError(f"ckptfs mounted {source} with {options}: {mount.log()}")
        assert got == status, message
        missing = [word for word in words if str(word) not in message]
        assert not missing, f"{missing} not in: {message}"
        return message
