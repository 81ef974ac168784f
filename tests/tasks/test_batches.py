import numpy as np
import pandas as pd
import pytest

from gitfs.errors import InvalidInput
from gitfs.tasks import resolve, rows_of
from tests.tasks.rows import BENCH, FIX

ROWS = [BENCH, BENCH | {"instance_id": "acme__widget-8", "base_commit": FIX}]
COLUMNS = {name: [row[name] for row in ROWS] for name in BENCH}


class Tensor:
    def tolist(self):
        return [False, False]


@pytest.mark.parametrize(
    "batch",
    [
        ROWS,
        np.array(ROWS),
        [[ROWS[0]], (ROWS[1],)],
        pd.DataFrame(ROWS),
        COLUMNS,
        COLUMNS | {"use_patch": Tensor(), "tests": [("a", "b")] * 3, "step": 4},
        {name: np.array(values) for name, values in COLUMNS.items()},
        {"data_source": ["a", "b"], "prompt": [{"role": ["user", "user"]}], "instance": COLUMNS},
        {"data_source": "a", "instance": np.array(ROWS)},
        {"prompts": ["a", "b"], "env_extras": [{"instance": row} for row in ROWS]},
    ],
)
def test_every_shape_of_batch_gives_its_rows(batch):
    assert [resolve(row) for row in rows_of(batch)] == [resolve(row) for row in ROWS]


@pytest.mark.parametrize("row", [BENCH | {"tests": ["a", "b"]}, {"prompt": [1, 2], "instance": BENCH}, {}])
def test_a_row_that_holds_lists_is_one_row(row):
    assert rows_of(row) == [row]


def test_a_batch_with_other_column_names():
    assert rows_of({"sha": ["a", "b"], "n": np.array([1, 2])}) == [{"sha": "a", "n": 1}, {"sha": "b", "n": 2}]


@pytest.mark.parametrize(("batch", "cause"), [(7, "not a row"), (COLUMNS | {"repo": ["a/b"]}, "lengths")])
def test_a_bad_batch_gives_a_refused_row(batch, cause):
    (row,) = rows_of(batch)
    with pytest.raises(InvalidInput, match=cause):
        resolve(row)


def test_an_iterator_is_not_consumed():
    batch = iter(ROWS)
    rows_of(batch)
    assert list(batch) == ROWS
