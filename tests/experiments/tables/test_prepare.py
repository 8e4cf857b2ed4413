import numpy as np
import pandas as pd
import pytest

from pp_bounded.experiments._tables.files import Reading
from pp_bounded.experiments._tables.prepare import Roles, prepare


@pytest.fixture
def prepared(tmp_path):
    def prepared(frame, share=0.2, **roles):
        frame.to_csv(tmp_path / "t.csv", index=False)
        return prepare(tmp_path / "t.csv", Roles("y", **roles), Reading(), share, 0)

    return prepared


@pytest.fixture
def visits():
    """Forty patients with five visits each, in no order."""
    generator = np.random.default_rng(0)
    patient = generator.permutation(200) // 5
    return pd.DataFrame(
        {
            "patient": [f"P{number}" for number in patient],
            "day": pd.Timestamp("2024-01-01")
            + pd.to_timedelta(generator.permutation(200) // 3, "D"),
            "dose": generator.normal(size=200),
            "y": generator.normal(size=40)[patient] + 0.3 * generator.normal(size=200),
        }
    )


def test_groups_are_held_out_whole_and_are_no_input(prepared, visits):
    data = prepared(visits, group="patient")
    assert not set(visits["patient"][data.training]) & set(visits["patient"][data.held_out])
    assert len(data.held_out) == 40
    assert [column.name for column in data.columns] == ["day", "dose"]
    assert len(prepared(visits, group="patient", keep=["patient"]).columns) == 3


def test_the_latest_rows_are_held_out_and_a_day_is_not_parted(prepared, visits):
    data = prepared(visits, time="day")
    assert visits["day"][data.training].max() < visits["day"][data.held_out].min()
    assert 40 <= len(data.held_out) < 43
    with pytest.raises(ValueError, match=r"row 2, column 'patient'.*--time needs"):
        prepared(visits, time="patient")


def test_a_counter_can_give_the_order_without_becoming_an_input(prepared, visits):
    data = prepared(visits.assign(n=range(200)), time="n")
    assert data.held_out.tolist() == list(range(160, 200))
    assert "n" not in [column.name for column in data.columns]


def test_with_both_the_latest_groups_to_begin_are_held_out(prepared, visits):
    data = prepared(visits, group="patient", time="day")
    starts = visits.groupby("patient")["day"].transform("min")
    assert starts[data.training].max() <= starts[data.held_out].min()
    assert not set(visits["patient"][data.training]) & set(visits["patient"][data.held_out])


def test_a_random_split_says_when_it_flatters(prepared, visits):
    assert "--group or --time" in prepared(visits).notes[-1]
    assert "--group" not in " ".join(prepared(visits, group="patient").notes)


def test_nothing_is_learned_from_the_held_out_rows(prepared, visits):
    before = prepared(visits)
    visits.loc[before.held_out, ["patient", "dose", "y"]] = ["secret", np.nan, 3.0]
    visits.loc[before.held_out, "day"] = pd.Timestamp("1950-01-01")
    after = prepared(visits)
    assert after.columns == before.columns
    np.testing.assert_array_equal(after.x[after.training], before.x[before.training])


def test_every_class_keeps_a_training_row(prepared):
    y = [*"abcdefgh", *"z" * 12]
    data = prepared(pd.DataFrame({"a": np.sin(np.arange(20)), "y": y}), share=0.9)
    assert set(data.y[data.training]) == set(y)
    assert sorted([*data.training, *data.held_out]) == list(range(20))


def test_no_row_is_left_out_for_its_size(prepared, visits):
    visits.loc[[3, 9], "dose"], visits.loc[[20, 21, 22], "y"] = -9999, [2000, 5000, 9000]
    data = prepared(visits)
    assert sorted([*data.training, *data.held_out]) == list(range(200))
