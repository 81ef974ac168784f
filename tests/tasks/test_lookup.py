import json

import pytest

from gitfs.errors import InvalidInput, NotFound
from gitfs.tasks import find_row, row_name
from tests.tasks.rows import BENCH, FIX, R2E, R2E_IMAGE, SMITH, SMITH_ID


def test_finds_a_row_among_bad_ones():
    assert find_row([None, {"instance_id": "x"}, SMITH, BENCH], SMITH_ID) == SMITH


@pytest.mark.parametrize("name", ["python-pillow__Pillow-cd34cd34cd34", R2E_IMAGE, FIX])
def test_an_r2e_row_has_three_names(name):
    assert find_row([BENCH, R2E], name) == R2E


def test_duplicates_must_give_one_task():
    assert find_row([BENCH, BENCH | {"patch": "other"}], "acme__widget-7") == BENCH
    with pytest.raises(InvalidInput, match="different tasks"):
        find_row([BENCH, BENCH | {"base_commit": FIX}], "acme__widget-7")


@pytest.mark.parametrize("typo", ["acme_widget-7", "WIDGET-7"])
def test_a_miss_suggests_near_ids(typo):
    with pytest.raises(NotFound, match="did you mean acme__widget-7"):
        find_row([SMITH, BENCH], typo)


def test_a_miss_mentions_an_unreadable_line(tmp_path):
    (path := tmp_path / "rows.jsonl").write_text(f"{json.dumps(SMITH)}\n{json.dumps(BENCH)[:50]}\n")
    with pytest.raises(NotFound, match="line 2 is not valid JSON"):
        find_row(path, "acme__widget-7")


@pytest.mark.parametrize(
    ("row", "columns", "name"),
    [
        ({"instance": BENCH | {"base_commit": "bad"}}, None, "acme__widget-7"),
        ({"task": 12}, {"instance_id": "task"}, "12"),
        ({"instance": "{broken"}, None, None),
        ({"instance_id": float("nan")}, None, None),
        (BENCH, {"unknown": "x"}, None),
        (None, None, None),
    ],
)
def test_row_name(row, columns, name):
    assert row_name(row, columns=columns) == name
