import math
import random

import pytest

from workbench.bisection.narrowing import narrow


@pytest.mark.parametrize("count", [2, 7, 64, 1000])
def test_one_item_is_found_with_one_test_more_than_a_binary_search(count):
    for guilty in range(0, count, max(count // 50, 1)):
        asked = []
        assert narrow(range(count), lambda items: asked.append(items) or guilty in items) == (guilty,)  # noqa: B023
        assert len(set(asked)) == len(asked) <= math.ceil(math.log2(count)) + 1


def test_of_several_faulty_items_the_first_is_found():
    generator = random.Random(0)
    for _ in range(200):
        guilty = set(generator.sample(range(50), 3))
        assert narrow(range(50), guilty.intersection) == (min(guilty),)


def test_a_group_is_found_without_the_items_between_its_own():
    generator = random.Random(0)
    for _ in range(300):
        count = generator.randint(4, 60)
        group = set(generator.sample(range(count), generator.randint(2, 4)))
        assert narrow(range(count), group.issubset) == tuple(sorted(group))
