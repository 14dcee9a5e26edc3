"""Slow storage: a folder seen through tests/mirror/mirror.c."""

import json

from support.mounts import BINARY, Mount


class Mirror(Mount):
    """Mounts `folder` in the empty folder `scratch`, with nothing of it in the page cache."""

    def __init__(self, folder, scratch, milliseconds, *, blank=False):
        path = scratch / "mirror"
        path.mkdir()
        command = [BINARY.with_name("mirror"), folder, path, str(milliseconds), *["blank"] * blank]
        super().__init__(command, path, scratch / "mirror.log")

    def counts(self):
        """Unmounts, and returns the `bytes` and `reads` it served, and the `lone_reads` that overlapped no other."""
        self.unmount()
        return json.loads(self.log().splitlines()[-1])
