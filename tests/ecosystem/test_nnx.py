"""The manual's recipe for Flax NNX learns, and updates the buffer in place.

Its block is fenced as `py`, which the other tests of the manual pass over: NNX uses JAX's private
names, and can't always be imported beside the newest JAX.
"""

import re
from pathlib import Path

import jax
import pytest

import jaxreplay

nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)
pytestmark = [pytest.mark.slow, pytest.mark.ci, pytest.mark.usefixtures("optimizing_compiler")]

MANUAL = (Path(__file__).parents[2] / "docs/recipes/index.md").read_text()
SETUP = re.findall(r"^```python\n(.*?)^```$", MANUAL, re.M | re.S)[0]
(RECIPE,) = re.findall(r"^```py\n(.*?)^```$", MANUAL, re.M | re.S)


def run(recipe):
    names = {}
    exec(SETUP + recipe, names)
    return names


def address(state):
    return max(jax.tree.leaves(state), key=lambda x: x.nbytes).unsafe_buffer_pointer()


def stays_in_place(page):
    state = page["state"]
    before = address(state)
    after = page["train_step"](page["critic"], page["optimizer"], state, page["steps"], page["key"])
    assert page["buffer"].stats(after)["num_steps"] == 101 * 8
    return address(after) == before


def test_the_recipe_learns_in_place():
    page = run(RECIPE)
    batch = page["buffer"].sample(page["state"], page["key"], 256)
    untrained = nnx.Linear(1, 1, rngs=nnx.Rngs(0))
    assert page["loss"](page["critic"], batch) < page["loss"](untrained, batch)
    assert stays_in_place(page)
    assert all(x.is_deleted() for x in jax.tree.leaves(page["state"]))


def test_without_donation_it_copies():
    assert not stays_in_place(run(RECIPE.replace('(donate_argnames="state")', "")))


@pytest.mark.parametrize("donates", [True, False])
def test_find_copies_checks_the_step(donates):
    page = run(RECIPE if donates else RECIPE.replace('(donate_argnames="state")', ""))
    arguments = (page[name] for name in ("critic", "optimizer", "state", "steps", "key"))
    cures = [copy.cure for copy in jaxreplay.find_copies(page["train_step"], *arguments)]
    assert cures == [] if donates else "not donated" in cures[0]


def test_a_module_that_holds_the_state_can_be_donated():
    page = run("")
    buffer = page["Buffer"](100_000)

    class Agent(nnx.Module):
        def __init__(self):
            self.replay = nnx.Variable(buffer.init(page["example"]))

    @nnx.jit(donate_argnames="agent")
    def collect(agent, steps):
        agent.replay.set_value(buffer.extend(agent.replay.get_value(), steps))

    agent = Agent()
    before = address(agent.replay.get_value())
    collect(agent, page["steps"])
    assert address(agent.replay.get_value()) == before
    assert buffer.stats(agent.replay.get_value())["num_steps"] == 8
