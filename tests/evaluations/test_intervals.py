import random

import pytest

from subflows.evaluations.intervals import Scores

DRAWS = {
    "bools": (0.9, lambda chance: float(chance.random() < 0.9)),
    "fractions": (0.5, lambda chance: chance.choice([0.123, 0.877])),
    "rare zeros": (0.97 * 0.8, lambda chance: 0.8 * (chance.random() < 0.97)),
}


@pytest.mark.parametrize("kind", DRAWS)
def test_the_true_mean_seldom_leaves_the_interval_however_often_one_looks(kind):
    mean, draw = DRAWS[kind]
    chance, misses = random.Random(1), 0
    for _ in range(100):
        scores = Scores(error=0.2)
        for _ in range(30):
            for _ in range(5):
                scores.add(draw(chance))
            if scores.is_above(mean) or scores.is_below(mean):
                misses += 1
                break
    assert misses <= 20


def scores_of(right, wrong, unscored=0):
    scores = Scores(error=0.05)
    for score in [1] * right + [0] * wrong:
        scores.add(score)
    for _ in range(unscored):
        scores.add_unscored()
    return scores


def test_the_interval_narrows_around_the_mean():
    assert scores_of(0, 0).interval() == (0, 1)
    low, high = scores_of(950, 50).interval()
    assert 0.92 < low < 0.95 < high < 0.975


def test_an_unscored_case_counts_against_each_end():
    lossy = scores_of(90, 10, unscored=20)
    assert lossy.mean == 0.9
    assert lossy.interval() == (scores_of(90, 30).interval()[0], scores_of(110, 10).interval()[1])


@pytest.mark.parametrize("right", [17, 19])
def test_as_many_cases_as_it_asks_for_do_settle_it(right):
    times = scores_of(right, 20 - right).cases_to_settle(0.9) // 20
    too_few, enough = (scores_of(right * n, (20 - right) * n) for n in (times - 1, times + 1))
    assert not too_few.is_above(0.9)
    assert not too_few.is_below(0.9)
    assert enough.is_above(0.9) or enough.is_below(0.9)
    assert scores_of(9, 1).cases_to_settle(0.9) is None
