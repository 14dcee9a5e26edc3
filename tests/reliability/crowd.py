"""Many readers at once, each checking what it gets."""

import os
import random
from concurrent.futures import ThreadPoolExecutor

from support.mounts import contents

VIEWS = {
    "mp1": {"mp": 1},
    "mp3-bf16": {"mp": 3, "dtype": "bf16"},
    "mp4-int8": {"mp": 4, "quant": "int8"},
    "mp6-row4": {"mp": 6, "quant": "row4"},
}


def expected_files(ckptfs, source):
    """What one process with no cache makes of every view, by path under a mount of view folders."""
    exports = {name: contents(ckptfs.export(source, cache="off", **view)) for name, view in VIEWS.items()}
    return {f"{view}/{name}": data for view, files in exports.items() for name, data in files.items()}


def read_at_random(mount, expected, seed, files):
    generator = random.Random(seed)
    for name in generator.choices(sorted(expected), k=files):
        data = expected[name]
        with open(mount / name, "rb", buffering=0) as file:
            for _ in range(3):
                offset, size = generator.randrange(len(data)), generator.choice([1, 5000, 1 << 20])
                assert os.pread(file.fileno(), size, offset) == data[offset : offset + size], f"{name} at {offset}"
            assert generator.random() < 0.7 or file.readall() == data, name


def crowd(mount, expected, *, readers=64, files=8, seed=0):
    with ThreadPoolExecutor(readers) as pool:
        list(pool.map(lambda reader: read_at_random(mount, expected, (seed << 16) + reader, files), range(readers)))
