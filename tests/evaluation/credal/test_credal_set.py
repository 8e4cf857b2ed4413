import pickle

import numpy as np
import pytest

from pp_bounded import evaluation as ev


@pytest.fixture
def member(make_idata):
    def make(x=(0.1, 0.2), num_inputs=3, binds=False, num_draws=5):
        return make_idata(
            predictions={"mu": np.zeros((1, num_draws, num_inputs))},
            constant_data={"x": np.asarray(x)},
            region={"binds": [binds]},
        )

    return make


def test_a_set_grows_without_touching_its_members(member):
    source = {"a": member()}
    one = ev.CredalSet(source)
    two = one.with_member("b", member(num_draws=9, x=np.float32([0.1, 0.2])))
    source["c"] = member()
    assert (list(one), list(two)) == (["a"], ["a", "b"])
    assert two["a"] is source["a"]
    assert list(pickle.loads(pickle.dumps(two))) == ["a", "b"]
    with pytest.raises(TypeError):
        one["b"] = member()
    with pytest.raises(ValueError, match="already has a member 'a'"):
        one.with_member("a", member())


def test_an_empty_set_and_a_lone_posterior_are_refused(member):
    with pytest.raises(ValueError, match="empty"):
        ev.CredalSet({})
    with pytest.raises(TypeError, match="from_modes"):
        ev.CredalSet(member())


@pytest.mark.parametrize(
    ("change", "message"), [({"x": (0.1, 0.3)}, "constant_data"), ({"num_inputs": 4}, "sizes")]
)
def test_members_whose_inputs_differ_are_refused(member, change, message):
    with pytest.raises(ValueError, match=f"'a' and 'b' differ.*{message}"):
        ev.CredalSet({"a": member()}).with_member("b", member(**change))


def test_plain_members_whose_inputs_differ_are_refused():
    with pytest.raises(ValueError, match="'a' and 'b' differ"):
        ev.CredalSet({"a": np.zeros((1, 5, 2)), "b": np.zeros((1, 5, 3))})


def test_a_truncated_member_is_announced_once(member, recwarn):
    with pytest.warns(UserWarning, match=r"wall truncates the members \['b'\]"):
        credal = ev.CredalSet({"a": member(), "b": member(binds=True)})
    assert credal.with_member("c", member()).truncated == ("b",)
    assert "truncated by a wall: ['b']" in repr(credal)
    assert not [warning for warning in recwarn if "wall" in str(warning.message)]


def test_a_mixtures_modes_become_members_even_at_zero_weight(make_idata, member):
    theta = np.array([1.0, 3.0, 10.0])[:, None] * np.ones(4)
    idata = make_idata(
        posterior={"theta": theta}, observed_data={"y": [1.0]}, weight=[0.5, 0.5, 0], mode=[0, 0, 1]
    )
    credal = ev.CredalSet.from_modes(idata)
    assert type(credal["mode 1"]) is type(idata)
    assert credal["mode 1"]["observed_data"]["y"].item() == 1
    assert ev.credal_expectation(credal).expectation.values.tolist() == [2, 10]
    with pytest.raises(ValueError, match="which mode"):
        ev.CredalSet.from_modes(member())


def test_chains_that_hop_between_modes_are_split_by_draw(make_idata):
    mode = np.array([[0, 1, 1], [1, 0, 1]])
    idata = make_idata(posterior={"x": 10.0 * mode}, sample_stats={"mode": mode})
    found = {
        n: m["posterior"]["x"].values.tolist() for n, m in ev.CredalSet.from_modes(idata).items()
    }
    assert found == {"mode 0": [[0, 0]], "mode 1": [[10] * 4]}
