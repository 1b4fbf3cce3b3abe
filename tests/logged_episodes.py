"""Random episodes for the loaders' tests, and the steps that they must give."""

import dataclasses

import numpy as np

LIMIT = 6


@dataclasses.dataclass
class Episode:
    obs: list  # One longer than the other two.
    action: list
    reward: list
    terminated: bool

    def __len__(self):
        return len(self.action)

    def at_end(self, value, rows=0):
        """A flag that is `value` on the last step, or `rows` rows later."""
        return [False] * (len(self) - 1 + rows) + [bool(value)]


def random_episodes(seed):
    """Those of `LIMIT` steps are truncated, and the others terminate. There are some of each."""
    rng = np.random.default_rng(seed)
    lengths = [LIMIT, 2, *rng.integers(1, LIMIT + 1, 10)]
    return [
        Episode(
            obs=[100.0 * number + t for t in range(length + 1)],
            action=rng.integers(1, 9, length).tolist(),
            reward=rng.uniform(1, 2, length).tolist(),
            terminated=length < LIMIT,
        )
        for number, length in enumerate(rng.permutation(lengths).tolist())
    ]


def true_steps(episodes, has_final_obs):
    """What the manual promises, as rows of obs, next_obs, action, reward and the two flags."""
    rows = []
    for episode in episodes:
        obs = list(episode.obs)
        if not has_final_obs:
            obs[-1:] = obs[-2:-1] if episode.terminated else []
        for t in range(len(obs) - 1):
            is_last = t == len(obs) - 2
            flags = is_last and episode.terminated, is_last and not episode.terminated
            rows.append((obs[t], obs[t + 1], episode.action[t], episode.reward[t], *flags))
    return rows


def as_rows(steps):
    names = ("obs", "next_obs", "action", "reward", "terminated", "truncated")
    return list(zip(*(steps[name].tolist() for name in names), strict=True))


def joined(tables):
    return {name: [x for table in tables for x in table[name]] for name in tables[0]}


def plain(e):
    return {"obs": e.obs[:-1], "action": e.action, "reward": e.reward}


def with_next(e):
    return plain(e) | {"next_obs": e.obs[1:]}


def with_final_row(e):
    return {"obs": e.obs, "action": [*e.action, 5], "reward": [*e.reward, 0.0]}


def first(e, rows=0):
    return e.at_end(True, rows)[::-1]


def inverted(flag):
    return [1.0 - x for x in flag]


def rlds(e):
    return with_final_row(e) | {
        "is_first": first(e, 1),
        "is_last": e.at_end(True, 1),
        "is_terminal": e.at_end(e.terminated, 1),
        "discount": [*inverted(e.at_end(e.terminated)), 0.0],
    }


def drq(e):
    return {
        "observation": e.obs,
        "action": [0, *e.action],
        "reward": [[r] for r in (0.0, *e.reward)],
        "discount": [[d] for d in inverted(e.at_end(e.terminated, 1))],
    }


def torchrl(e):
    never = e.at_end(False)
    return {"observation": e.obs[:-1], "action": e.action, "done": never, "terminated": never} | {
        "next/observation": e.obs[1:],
        "next/reward": e.reward,
        "next/done": e.at_end(True),
        "next/terminated": e.at_end(e.terminated),
        "next/truncated": e.at_end(not e.terminated),
    }


def shown(steps):
    """The steps as text: `a>b` has `obs` a and `next_obs` b; T is terminated and X truncated."""
    columns = (steps[name].tolist() for name in ("obs", "next_obs", "terminated", "truncated"))
    return " ".join(f"{a:g}>{b:g}{'T' * t}{'X' * x}" for a, b, t, x in zip(*columns, strict=True))
