"""Dataset rows for real repositories."""

import json

from tests.support import dump


def rows_for(origin, count, files=1):
    """SWE-bench rows for new commits, which differ by one file."""
    origin.commit({f"pkg{number % 20}/{number}.py": f"# {origin.name} {number}\n" for number in range(files)})
    return [
        {"instance_id": f"task-{number}", "repo": origin.name, "base_commit": origin.commit({"task": str(number)})}
        for number in range(count)
    ]


def write_rows(folder, rows):
    (path := folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def read_everything(host, box) -> int:
    """How many FUSE requests it takes."""
    before = host.requests()
    assert dump(box.path)
    return host.requests() - before
