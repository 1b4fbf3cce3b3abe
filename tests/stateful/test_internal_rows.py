"""The rows that a `Stateful` masks out itself end no episode, whatever flags they hold."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from helpers import episodes, everything, stack, step

from jaxreplay import Buffer, Episodes, Stateful


@pytest.mark.slow
def test_rows_that_wait_for_room():
    buffer = Buffer(2, overwrite=False)
    replay = Stateful(buffer, buffer.init(step()))
    with ThreadPoolExecutor() as pool:
        adding = pool.submit(replay.extend, stack(episodes([1, 2, 3, 4], [5, 6, 7])), timeout=60)
        popped = [replay.pop(timeout=60) for _ in range(7)]
    adding.result()
    assert [int(batch.episode[0]) for batch in popped] == [0, 0, 0, 0, 1, 1, 1]


@pytest.mark.slow
def test_the_rows_of_envs_that_have_another_writer():
    buffer = Buffer(32, num_envs=2, view=Episodes(4))
    replay = Stateful(buffer, buffer.init(step()))
    writer, last = replay.writer(0), step(9, end="T")
    writer.extend(stack(episodes([1, 2], [3, 4])[:3]))
    while replay.stats()["num_steps"] < 3:
        pass
    replay.add(stack([last, last]), mask=[False, True])
    # The learner's block of rows still holds the flagged step from the first write.
    for each in (step(4), step(5), step(6, end="T")):
        writer.add(each)
    writer.close()
    found = everything(buffer, replay.state).data["obs"]
    np.testing.assert_array_equal(found, [[1, 2, 0, 0], [3, 4, 5, 6], [9, 0, 0, 0]])
    replay.close()
