"""A task with a bug to fix, and the examples in the docs."""

import re
from pathlib import Path

from tests.support import run

PROJECT = Path(__file__).parents[2]
BUGGY, FIXED = "add() { echo $(($1 - $2)); }\n", "add() { echo $(($1 + $2)); }\n"
FIX = "sed -i 's/ - / + /' add.sh"
CHECK = '. ./add.sh && test "$(add 2 3)" = 5'
# Unless told otherwise, litellm downloads tables and the Hub's client checks for updates.
OFFLINE = {
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_DATASETS_OFFLINE": "1",
    "HF_UPDATE_DOWNLOAD_COUNTS": "0",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "True",
    "LITELLM_LOCAL_BLOG_POSTS": "True",
}


def buggy_task(origin) -> dict:
    """A SWE-bench row. The origin's next commit is the fix."""
    base = origin.commit({"add.sh": BUGGY, "README": origin.name})
    origin.commit({"add.sh": FIXED}, "the fix")
    return {
        "instance_id": origin.name.replace("/", "__") + "-1",
        "repo": origin.name,
        "base_commit": base,
        "problem_statement": "add subtracts",
        "eval_script": CHECK,
    }


def passes(folder) -> bool:
    return run("sh", "-c", CHECK, cwd=folder, check=False).returncode == 0


def grade(fs, row, patch: bytes) -> bool:
    with fs.mount_task(row, grader=True) as box:
        assert not passes(box.path)
        run("git", "apply", cwd=box.path, input=patch)
        return passes(box.path)


def examples(page: str, heading: str) -> list[str]:
    """The code blocks between a heading and the next."""
    section = re.search(rf"(?ms)^#+ {re.escape(heading)}\n(.*?)(?=^##|\Z)", (PROJECT / "docs" / page).read_text())
    return re.findall(r"(?ms)^```\w+\n(.*?)^```", section[1])


def run_example(page: str, heading: str, **names) -> dict:
    [code] = examples(page, heading)
    exec(compile(code, f"docs/{page}, {heading}", "exec"), names)
    return names
