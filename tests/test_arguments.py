import jax
import pytest

from pp_bounded._arguments import jax_key, refuse_foreign


def test_a_seed_stands_for_the_key_that_jax_makes_of_it():
    assert jax_key(None, 3) == jax.random.key(3)
    raw = jax.random.PRNGKey(3)
    assert jax_key(raw, None) is raw


@pytest.mark.parametrize(
    ("key", "seed", "message"),
    [(None, None, "one of them"), (0, 0, "one of them"), (0, None, "seed="), (None, -1, "0 or")],
)
def test_anything_but_one_key_or_one_seed_is_refused(key, seed, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jax_key(key, seed)


def test_another_librarys_keyword_is_answered_with_ours():
    with pytest.raises(TypeError, match="num_samples= in place of draws=, and modes= in place"):
        refuse_foreign(["draws", "beta", "chains"], chains="modes")
