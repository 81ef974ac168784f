"""Seeded histories in which every object has a marker of its own, and a search of a sandbox for them."""

import os
import re

from tests.support import dump, git, run

MARKER = re.compile(rb"marker-[0-9a-f]{16}")


def generate(origin, random, count) -> list[str]:
    """Merges, side branches, new roots, reverts and skewed dates, with tags of every kind. Returns the commits."""

    def marker():
        return f"marker-{random.getrandbits(64):016x}"

    def data(text):
        return f"data {len(text)}\n{text}\n"

    shared = "".join(f"{random.random()}\n" for _ in range(40))  # so that versions are stored as deltas
    trees, stream = [], ""
    for number in range(count):
        recent = range(max(0, number - 4), number)
        parents = random.sample(recent, min(len(recent), random.choice([0] + [1] * 10 + [2] * 4 + [3])))
        files = dict(trees[random.choice(range(number) if random.random() < 0.2 else parents)]) if parents else {}
        if not files or random.random() < 0.8:  # otherwise a revert, or no change
            files[random.choice(["a", "b", "d/c", "d/e/f", f"d/{marker()}"])] = shared + marker()
        trees.append(files)
        stream += f"commit refs/heads/b{number}\nmark :{number + 1}\n"
        stream += f"committer t <t@t> {random.randrange(10**9, 2 * 10**9)} +0000\n{data(marker())}"
        stream += "".join(f"{'merge' if n else 'from'} :{parent + 1}\n" for n, parent in enumerate(parents))
        stream += "deleteall\n" + "".join(f"M 644 inline {path}\n{data(text)}" for path, text in files.items())
    origin.git("fast-import", "--quiet", input=stream.encode())
    commits = origin.git("rev-parse", *(f"b{number}" for number in range(count))).split()
    for form in ("{}", "{}", "{}", "{}^{{tree}}", "{}^{{tree}}"):
        target = form.format(random.choice(commits))
        origin.git("tag", marker(), target)
        origin.git("tag", "-a", "-m", marker(), inner := marker(), target)
        origin.git("tag", "-a", "-m", marker(), marker(), inner)
        if random.random() < 0.5:
            origin.git("tag", "-d", inner)
    blob = origin.git("ls-tree", "-r", random.choice(commits)).split()[2]
    origin.git("tag", "-a", "-m", marker(), marker(), blob)
    return commits


def objects(repo) -> dict[str, bytes]:
    """The content of every object that a repository holds, reachable or not."""
    output, found, at = run("git", "cat-file", "--batch-all-objects", "--batch", cwd=repo).stdout, {}, 0
    while at < len(output):
        end = output.index(b"\n", at) + 1
        oid, _, size = output[at:end].split()
        found[oid.decode()], at = output[end : end + int(size)], end + int(size) + 1
    return found


def reached(repo, *arguments) -> set[str]:
    return set(git(repo, "rev-list", "--objects", "--no-object-names", *arguments).split())


def assert_sealed(box, allowed: dict[str, bytes], everything: dict[str, bytes], scratch, tags=()):
    """The sandbox holds exactly `allowed`, and no marker or id that those objects and the `tags` do not."""
    assert objects(box.path) == allowed
    haystack = []
    for path, (_, content) in dump(box.path, skip=()).items():
        haystack += [os.fsencode(path), os.fsencode(content or b"")]
        if path.endswith(".pack"):
            # Indexing it alone proves that it needs no outside base, and has nothing that its own index omits.
            run("git", "index-pack", "-o", scratch / "idx", box.path / path, cwd=scratch)
            assert (scratch / "idx").read_bytes() == (box.path / path).with_suffix(".idx").read_bytes()
    found, public = b"\0".join(haystack), b"\0".join([*allowed.values(), *map(os.fsencode, tags)])
    secrets = set(MARKER.findall(b"\0".join(everything.values()))) - set(MARKER.findall(public))
    assert secrets and not secrets & set(MARKER.findall(found))
    for oid in everything.keys() - allowed.keys():
        assert oid.encode() not in found and bytes.fromhex(oid) not in found
