"""Seeded trees with awkward names, modes and content, and objects that git itself would not make."""

import os
import zlib
from pathlib import Path

NAMES = [b"a", b"b.txt", b"c.bat", b"d.c", b"E", b"sp ace", b"-dash", b"\xff\xfe", "é".encode(), b"new\nline"]
NAMES += [b"a.b", b"a-b", b"*", b":colon", b"co,mma", b"back\\slash", b"x" * 255, b".hidden", b"u.utf16"]
TEXTS = [b"", b"one\ntwo\n", b"crlf\r\nlines\r\n", b"mixed\r\nends\n", b"$Id$ and $Id$\n", b"no end", b"\0binary\n"]
RULES = [b"* text=auto", b"*.bat eol=crlf", b"*.c ident", b"*.txt text eol=crlf", b"a -text", b"E text eol=lf"]
RULES += [b"* text=auto eol=crlf", b"*.c -ident", b"a/** eol=crlf ident"]


def generate(random, depth=0, prefix=b""):
    """Files for `tests.support.write`."""
    files = {}
    if random.random() < 0.4:
        files[prefix + b".gitattributes"] = b"\n".join(random.sample(RULES, 2)) + b"\n"
    for name in random.sample(NAMES, random.randint(2, 7)):
        kind = random.choice(["file"] * 4 + ["exec", "link", "big"] + ["directory"] * 3 * (depth < 3))
        if kind == "directory":
            files |= generate(random, depth + 1, prefix + name + b"/")
        elif kind == "link":
            files[prefix + name] = ("link", random.choice(["a", "../b.txt", "/etc/passwd", "nowhere"]))
        elif kind == "big":
            files[prefix + name] = random.randbytes(random.choice([4095, 4096, 4097, 131072, 300_001]))
        else:
            files[prefix + name] = (kind, random.choice(TEXTS))
    return files


def raw_tree(origin, entries) -> str:
    """A tree of (mode, name, id) entries, whatever they are."""
    data = b"".join(b"%b %b\0%b" % (mode, name, bytes.fromhex(oid)) for mode, name, oid in entries)
    return origin.git("hash-object", "-t", "tree", "-w", "--literally", "--stdin", input=data)


def blob(origin, content: bytes) -> str:
    return origin.git("hash-object", "-w", "--stdin", input=content)


def commit_tree(origin, tree: str) -> str:
    commit = origin.git("commit-tree", tree, "-m", "raw")
    origin.git("update-ref", "refs/heads/main", commit)
    return commit


def loosen(repo: Path, git) -> None:
    """Unpack a repository of the store, so that one object can be damaged alone."""
    for pack in repo.glob("objects/pack/*.pack"):
        data = pack.read_bytes()
        for part in pack.parent.glob(f"{pack.stem}.*"):
            part.unlink()
        git(repo, "unpack-objects", "-q", input=data)


def overwrite_object(repo: Path, oid: str, content: bytes | None) -> None:
    """Give a loose object other content under the same id; None makes it unreadable."""
    path = repo / "objects" / oid[:2] / oid[2:]
    os.unlink(path)
    path.write_bytes(b"garbage" if content is None else zlib.compress(b"blob %d\0%b" % (len(content), content)))
