"""Changes the working folder at random, and prints each outcome and the tree that results."""

import contextlib
import ctypes
import errno
import os
import random
import shutil
import stat
from pathlib import Path

libc = ctypes.CDLL(None, use_errno=True)
RENAMEAT2 = {"x86_64": 316, "aarch64": 276}[os.uname().machine]


def append(path, _):
    with open(path, "a") as file:
        file.write("+")


def raw_rename(source, destination):
    if libc.syscall(RENAMEAT2, -100, source.encode(), -100, destination.encode(), 0, 0) != 0:
        raise OSError(ctypes.get_errno(), "")


def chmod_by_descriptor(path, _):
    with open(path) as file:
        os.fchmod(file.fileno(), 0o750)


def visit(path, _):
    with contextlib.ExitStack() as stack:
        stack.callback(os.chdir, home := os.getcwd())
        os.chdir(path)
        return os.path.relpath(os.getcwd(), home), sorted(os.listdir())


OPERATIONS = [
    lambda path, other: Path(path).write_text(other),
    lambda path, _: Path(path).read_text(),
    lambda path, _: Path(path).touch(exist_ok=False),
    lambda path, _: os.truncate(path, 2),
    lambda path, _: os.chmod(path, 0o700),
    lambda path, _: os.utime(path),
    lambda path, _: os.mkdir(path),
    lambda path, _: os.makedirs(path, exist_ok=True),
    lambda path, _: os.rmdir(path),
    lambda path, _: os.unlink(path),
    lambda path, _: shutil.rmtree(path),
    lambda path, other: os.symlink(os.path.basename(other), path),
    os.rename,
    raw_rename,
    shutil.copy2,
    append,
    chmod_by_descriptor,
    visit,
]


def tree(folder):
    for entry in sorted(os.scandir(folder), key=lambda entry: entry.name):
        if entry.is_symlink():
            yield entry.path, os.readlink(entry)
        elif entry.is_dir():
            yield entry.path, list(tree(entry.path))
        else:
            yield entry.path, Path(entry).read_text(), stat.filemode(entry.stat().st_mode)


choose = random.Random(0)
for folder in sorted(os.listdir("trees")):
    for _ in range(60):
        paths = [os.path.join("trees", folder, *choose.choices("abc", k=choose.randint(1, 3))) for _ in "12"]
        operation = choose.choice(OPERATIONS)
        try:
            outcome = operation(*paths)
        except OSError as error:
            # Where a rename is wrong in two ways, either may be reported.
            outcome = "refused" if operation in (os.rename, raw_rename) else errno.errorcode.get(error.errno)
        print(OPERATIONS.index(operation), *paths, outcome)
    print(list(tree(os.path.join("trees", folder))))
