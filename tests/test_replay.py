"""A resumed stream whose feed repeats rows, some of which have changed."""

import warnings

import numpy as np
import pandas as pd
import pytest
from scipy.stats import multivariate_normal
from test_stream import DOSED, OU, doses, load, record, resumed

import zakai as zk


def exact(rows):
    """The log-likelihood of the model OU, from the covariance of all its readings."""
    t, y = np.array([(row["t"] - rows[0]["t"], row["y"]) for row in rows if row["y"] is not None]).T
    cov = (np.exp(-abs(t - t[:, None])) + np.exp(-(t + t[:, None]))) / 2
    return multivariate_normal(cov=cov + np.eye(len(t)) / 4).logpdf(y)


def saved(rows, path, model=OU, **options):
    resumed(load(model), rows, path, [], **options)
    return zk.Stream(load(model), path, **options)


def with_y(rows, k, y):
    return [*rows[:k], rows[k] | {"y": y}, *rows[k + 1 :]]


@pytest.mark.parametrize("used, changed", [(7, 0), (12, 3), (16, 15), (22, 7 + 11), (22, 8), (22, 21)])
def test_a_correction_within_the_history_is_used(used, changed, tmp_path):
    """In the current block and in the one before, with and without a stored law before those."""
    stream = saved(record(used), tmp_path / "s", history=8)
    rows = with_y(record(45), changed, 1.7)
    updates = list(map(stream.update, rows[:used]))
    revised = updates.pop(changed)
    assert not any(updates)
    assert (revised.revised, revised.rows, revised.time) == ((changed + 1,), used, rows[used - 1]["t"])
    assert revised.loglik == pytest.approx(exact(rows[:used]), abs=1e-11)
    assert list(map(stream.update, rows[used:]))[-1].loglik == pytest.approx(exact(rows), abs=1e-11)
    stream.save()
    assert not any(map(zk.Stream(load(OU), tmp_path / "s", history=8).update, rows))


def test_the_grid_holds_its_error_through_a_correction(tmp_path):
    stream = saved(record(30), tmp_path / "s", method="grid", history=12, tol=1e-4)
    last = list(map(stream.update, rows := with_y(record(34), 18, -1.0)))[-1]
    assert abs(last.loglik - exact(rows)) <= last.loglik_error <= 1e-4


def test_an_input_is_corrected_in_one_of_several_dated_series(tmp_path):
    stream, rows = saved(doses(30), tmp_path / "s", DOSED), doses(30)
    rows[11]["dose"] = 3.0
    (revised,) = filter(None, map(stream.update, rows))
    assert revised.loglik == pytest.approx(zk.filter(load(DOSED), pd.DataFrame(rows)).loglik, abs=1e-10)
    assert revised.time == max(row["day"] for row in rows if row["who"] == rows[11]["who"])


@pytest.mark.parametrize(
    "edit, words",
    [
        (lambda rows: with_y(rows, 7, 0.5), "row 8 of its series at time 2 has changed"),
        (lambda rows: rows[:4] + rows[5:], "a row at time 1.25 has been removed"),
        (lambda rows: [*rows[:4], {"t": 1.1, "y": 0}, *rows[4:]], "a row at time 1.1 has been inserted"),
        (lambda rows: with_y(with_y(rows, 7, 0.5), 2, 0), "several rows up to time 8 differ"),
        (lambda rows: with_y(rows, 31, 0.5), "row 32, which has changed"),
    ],
)
def test_a_change_before_the_history_is_refused_by_name(edit, words, tmp_path):
    stream = saved(record(40), tmp_path / "s", history=8)
    with pytest.raises(zk.DataError, match=words):
        list(map(stream.update, edit(record(45))))
    assert stream.rows == 40 and stream.loglik == pytest.approx(exact(record(40)), abs=1e-11)


def test_rows_that_cannot_be_checked_are_owned(tmp_path):
    stream = saved(record(40), tmp_path / "s", history=8)
    with pytest.warns(UserWarning, match="26 rows that were passed over unchecked"):
        list(map(stream.update, record(45)[5:]))
    assert stream.loglik == pytest.approx(exact(record(45)), abs=1e-11)


def test_a_new_row_that_repeats_a_value_is_not_lost_silently(tmp_path):
    rows = [{"t": 1, "y": 0.0}, {"t": 2, "y": 1.0}, {"t": 2, "y": 0.0}]
    stream = saved(rows, tmp_path / "s")
    with pytest.warns(UserWarning, match="is passed over.*replay=False"):
        assert stream.update(rows[1]) is None
    with pytest.raises(zk.DataError, match="may be new or may correct"):
        stream.update(t=2, y=3)
    update = zk.Stream(load(OU), tmp_path / "s", replay=False).update(rows[1])
    assert update.loglik == pytest.approx(exact([*rows, rows[1]]), abs=1e-12)


@pytest.mark.parametrize("start", range(1, 12))
def test_a_feed_that_begins_inside_the_rows_of_one_time_counts_none_twice(start, tmp_path):
    """The history has only the last three of them."""
    rows = [{"t": 0, "y": k / 10} for k in range(13)]
    stream = saved(rows[:12], tmp_path / "s", history=2)
    with pytest.raises(zk.DataError, match="may be new") if start < 9 else pytest.warns(UserWarning):
        list(map(stream.update, rows[start:]))
    assert stream.loglik == pytest.approx(exact(rows[: 12 + (start >= 9)]), abs=1e-11)


@pytest.mark.parametrize("seed", range(3))
def test_no_edit_of_a_table_with_ties_and_repeated_values_is_silently_wrong(seed, tmp_path):
    rng, right = np.random.default_rng(seed), 0
    times = rng.choice(2, 26).cumsum().tolist()
    rows = [{"t": t, "y": float(rng.integers(3))} for t in [*times[:22], *(t + 1 for t in times[22:])]]
    resumed(load(OU), rows[:22], tmp_path / "s", [], history=6)
    for k in range(22):
        edits = with_y(rows, k, 2 - rows[k]["y"]), rows[:k] + rows[k + 1 :], [*rows[:k], rows[k] | {"y": 1}, *rows[k:]]
        for table, start in [*((edited, 0) for edited in edits), (rows, k)]:
            stream = zk.Stream(load(OU), tmp_path / "s", history=6)
            with warnings.catch_warnings(record=True, action="always") as doubts:
                try:
                    list(map(stream.update, table[start:]))
                except zk.DataError:
                    assert table != rows
                    continue
            right += (same := stream.loglik == pytest.approx(exact(table), abs=1e-10))
            # Without its first time's rows, a table is one that begins later.
            assert same or doubts or len(table) < len(rows) and rows[k]["t"] == rows[0]["t"]
    assert right >= 22
