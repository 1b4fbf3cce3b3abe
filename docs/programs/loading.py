"""Each argument of `datasets.load` on a small log, and `datasets.chunks`."""

import jax
import numpy as np

import jaxreplay
from jaxreplay import datasets

np.savez("demos.npz", observations=np.arange(7.0), rew=np.ones(6), done=[0, 1, 0, 0, 0, 1])
steps = datasets.load("demos.npz", time_limit=4)

buffer = jaxreplay.Buffer(1000, view=jaxreplay.Transitions(n_step=3))
state = buffer.init(jax.tree.map(lambda x: x[0], steps))
state = buffer.extend(state, steps)

# `format` names a convention that has no signature.
episode = {"image": [0, 1, 2, 3], "action": [0, 7, 8, 9], "reward": [0, 1, 2, 4]}
assert datasets.load(episode, format="dreamer")["action"].tolist() == [7, 8, 9]

# `rename` gives a field a standard name, or skips it. In CleanRL's PPO, `dones` marks first rows.
log = {"x": [0, 1, 10, 11], "dones": [0, 0, 1, 0], "notes": ["a", "b", "c", "d"]}
names = {"x": "obs", "dones": "is_first", "notes": None}
assert datasets.load(log, rename=names, ends="truncated")["next_obs"].tolist() == [1, 11]

# `ends` says that no episode hit a time limit, or that all did.
log = {"obs": [0, 1, 10, 11, 12], "done": [0, 1, 0, 0, 1]}
assert datasets.load(log, ends="terminated")["terminated"].sum() == 2

# `time_limit` truncates episodes of that length, and terminates shorter ones. The last step here
# is dropped, since it is truncated and has no next observation to bootstrap from.
assert datasets.load(log, time_limit=3)["terminated"].tolist() == [False, True, False, False]

# `next_obs=False` keeps every step, for behaviour cloning or `Fields(next_obs=None)`.
assert datasets.load(log, time_limit=3, next_obs=False)["obs"].tolist() == [0, 1, 10, 11, 12]

# `lagged` names the fields whose row `i` belongs to the step that led to observation `i`.
log = {"obs": [0, 1, 2], "reward": [0, 1, 2]}
assert datasets.load(log, lagged="reward", ends="truncated")["reward"].tolist() == [1, 2]

# `autoreset=True` leaves out the row after each episode's end, which only resets the env.
log = {"obs": [0, 1, 2, 10, 11], "terminated": [0, 1, 0, 0, 0], "truncated": [0] * 5}
assert datasets.load(log, autoreset=True)["next_obs"].tolist() == [1, 2, 11]

# `max_bytes` limits the memory of all the files together.
steps = datasets.load("demos.npz", time_limit=4, max_bytes=2**20)

# Chunks all have one size, so `extend` compiles only once.
steps = datasets.load({"obs": range(7)}, ends="truncated")
buffer = jaxreplay.Buffer(1000)
state = buffer.init(jax.tree.map(lambda x: x[0], steps))
extend = jax.jit(buffer.extend, donate_argnums=0)
for chunk, mask in datasets.chunks(steps, 4):
    state = extend(state, chunk, mask=mask)
assert buffer.num_items(state) == 6
