"""A replay buffer in plain Python lists, written from the manual. It shares no code with jaxreplay.

It keeps every step for ever, and works out from scratch what is stored and what is drawable.
"""

import itertools
import math
from dataclasses import dataclass, field

import numpy as np


def zeros_like(value):
    if isinstance(value, dict):
        return {name: zeros_like(part) for name, part in value.items()}
    return np.zeros_like(value)


def copied(value):
    """Only the dicts, since no array is ever changed in place."""
    if isinstance(value, dict):
        return {name: copied(part) for name, part in value.items()}
    return value


def stacked(values):
    if isinstance(values[0], dict):
        return {name: stacked([value[name] for value in values]) for name in values[0]}
    return np.stack(values)


def same(a, b):
    if isinstance(a, dict):
        return all(same(a[name], b[name]) for name in a)
    return np.array_equal(a, b)


def ends(step):
    """Every step here has both flags and a `next_obs`, even if the buffer isn't shown them."""
    return bool(step["terminated"] or step["truncated"])


@dataclass
class Env:
    steps: list = field(default_factory=list)
    oldest: int = 0
    last_popped: int = -1
    frames: list = field(default_factory=list)  # For each step, where its frames begin.
    num_frames: int = 0

    def episode_start(self, t):
        while t > 0 and not ends(self.steps[t - 1]):
            t -= 1
        return t

    def run(self, t, limit):
        """The steps from `t`, up to `limit` of them, or to the episode's end."""
        found = []
        for step in self.steps[t : t + limit]:
            found.append(step)
            if ends(step):
                break
        return found

    def history(self, t, view):
        """The times of the steps that the item at `t` looks back on, whether they exist or not."""
        first = t - view.get("before", view.get("history", 1) - 1)
        is_padded = view.get("boundary") == "pad" or "history" in view
        return range(max(first, self.episode_start(t)) if is_padded else first, t)


class ListModel:
    def __init__(self, length, num_envs, view, sampler, sharing, overwrite, origin, style):
        self.unseen, self.step_discount = style.get("unseen", ()), style.get("discount")
        self.with_flags = style.get("with_flags", ())
        self.has_next_obs = "next_obs" not in self.unseen
        self.half_life = (sampler or {}).get("half_life")
        self.length, self.view, self.sampler = length, view, None if self.half_life else sampler
        self.sharing, self.overwrite, self.origin = sharing, overwrite, origin
        self.envs = [Env() for _ in range(num_envs)]
        self.priorities = {}
        self.largest = 1.0
        self.counts = dict.fromkeys(
            [
                "dropped_steps",
                "stale_updates",
                "rejected_priorities",
                "unshared_steps",
                "lost_episodes",
                "alpha_mismatches",
            ],
            0,
        )

    # Which items there are.

    def on_stride(self, env, t):
        if self.view["kind"] == "Episodes":
            return env.episode_start(t) == t
        crosses = self.view.get("boundary", "cross") == "cross"
        counted = self.origin + t if crosses else t - env.episode_start(t)
        return counted % self.view.get("stride", 1) == 0

    def window(self, env, t, view):
        """The steps of the item at `t`; "pending" if some are still to come; None if never."""
        found, first = self.from_start(env, t, view), env.history(t, view).start
        limit = max(env.oldest, env.episode_start(t) if view.get("boundary") == "drop" else 0)
        return found if first >= limit or found == "pending" else None

    def from_start(self, env, t, view):
        kind = view["kind"]
        if kind == "Steps":
            return [env.steps[t]]
        if kind == "Sequences" and view.get("boundary", "cross") == "cross":
            found = env.steps[t : t + view["length"]]
            return found if len(found) == view["length"] else "pending"
        limit = {"Episodes": len(env.steps) + 1, "Sequences": view.get("length")}.get(
            kind, view.get("n_step", 1)
        )
        found = env.run(t, limit)
        if kind in ("Transitions", "Hindsight") and not self.has_next_obs:
            if found[-1]["terminated"]:
                return found
            if found[-1]["truncated"]:
                return found[:-1] or None
            return found if t + limit < len(env.steps) else "pending"
        if ends(found[-1]):
            return None if view.get("boundary") == "drop" and len(found) < limit else found
        needed = limit + bool(view.get("next_fields"))
        return found if t + needed <= len(env.steps) else "pending"

    def starts(self, env):
        times = range(max(env.oldest, env.last_popped + 1), len(env.steps))
        return [t for t in times if self.on_stride(env, t)]

    def drawable(self):
        return [
            (e, t)
            for e, env in enumerate(self.envs)
            for t in self.starts(env)
            if isinstance(self.window(env, t, self.view), list)
        ]

    def is_stored(self, e, t):
        return 0 <= e < len(self.envs) and self.envs[e].oldest <= t < len(self.envs[e].steps)

    def newest(self, number):
        by_env = ([item for item in self.drawable() if item[0] == e] for e in range(len(self.envs)))
        return [item for items in by_env for item in items[::-1][:number]]

    def episode_span(self, e, t):
        if not self.is_stored(e, t):
            return None
        env = self.envs[e]
        rest = env.run(t, len(env.steps))
        return max(env.episode_start(t), env.oldest), t + len(rest) - 1, ends(rest[-1])

    def masses(self):
        if self.half_life:
            items = self.drawable()
            newer = {(e, t): sum(f == e and s > t for f, s in items) for e, t in items}
            return {item: 0.5 ** (number / self.half_life) for item, number in newer.items()}
        if self.sampler is None:
            return dict.fromkeys(self.drawable(), 1.0)
        eps, alpha = self.sampler.get("eps", 1e-6), self.sampler["alpha"]
        return {item: (self.priorities[item] + eps) ** alpha for item in self.drawable()}

    # What an item holds.

    def seen(self, step):
        return {name: value for name, value in step.items() if name not in self.unseen}

    def item(self, e, t, view=None, goal=None, n_step=None):
        found = self.whole_item(e, t, view or self.view, goal, n_step)
        return found | {"data": self.seen(found["data"])}

    def achieved(self, env, t):
        step = env.steps[t]["next_obs"] if self.has_next_obs else env.steps[t + 1]["obs"]
        return step["achieved_goal"]

    def whole_item(self, e, t, view, goal, n_step):
        env = self.envs[e]
        steps = list(map(copied, self.window(env, t, view)))[:n_step]
        found = {"episode": sum(map(ends, env.steps[:t]))}
        if view["kind"] == "Steps":
            return found | {"data": steps[0]}
        if view["kind"] in ("Sequences", "Episodes"):
            return found | self.padded(env, t, steps, view)
        following = list(map(copied, env.steps[t + len(steps) : t + len(steps) + 1]))
        if goal is not None:
            for step in steps + following:
                step["obs"]["desired_goal"] = step["next_obs"]["desired_goal"] = goal
            for i, step in enumerate(steps):
                arguments = self.achieved(env, t + i), goal
                info = {name: step[name] for name in view.get("info_fields", ())}
                step["reward"] = view["reward_fn"](*arguments, **info)
                if "terminated_fn" in view:
                    reached = bool(view["terminated_fn"](*arguments, **info))
                    step["truncated"] = step["truncated"] or (step["terminated"] and not reached)
                    if self.step_discount and step["terminated"] and not reached:
                        step["factor"] = step[self.step_discount] or 1
                    step["terminated"] = reached
                    if reached:
                        del steps[i + 1 :]
        last, total, factor = steps[-1], 0.0, 1.0
        for step in steps:
            total += factor * step["reward"]
            factor *= view["discount"] * step.pop("factor", step.get(self.step_discount, 1))
        from_last = ["next_obs", "terminated", "truncated", *view.get("last_fields", ())]
        found["data"] = steps[0] | {name: last[name] for name in from_last}
        for name, part in self.with_flags:
            value = last[name]
            found["data"][name] = steps[0][name] | {part: value[part]} if part else value
        found["data"]["reward"] = total
        found["discount"] = 0.0 if last["terminated"] else factor
        if next_fields := [*view.get("next_fields", ()), *([] if self.has_next_obs else ["obs"])]:
            after = zeros_like(last) if ends(last) else following[0]
            found["next"] = {name: after[name] for name in next_fields}
            found["has_next"] = not ends(last)
        if "history" in view:
            self.stack_frames(found, env, t, len(steps), view)
        return found

    def stack_frames(self, item, env, t, num_steps, view):
        """Replays the episode through a frame-stacking wrapper."""
        size, frames = view["history"], [x["obs"] for x in env.steps[env.episode_start(t) : t + 1]]
        frames = [
            frames[0] if view.get("fill") == "edge" else zeros_like(frames[0])
        ] * size + frames
        item["data"]["obs"] = stacked(frames[-size:])
        frames += [step["obs"] for step in env.steps[t + 1 : t + num_steps]]
        item["data"]["next_obs"] = stacked([*frames, item["data"]["next_obs"]][-size:])
        if "obs" in item.get("next", ()):
            item["next"]["obs"] = stacked([*frames, item["next"]["obs"]][-size:])

    def padded(self, env, t, steps, view):
        width = view.get("length") or view["max_length"]
        real = {s: env.steps[s] for s in env.history(t, view)} | dict(enumerate(steps[:width], t))
        times = range(t - view.get("before", 0), t + width)

        def padding(s):
            nearest = real[min(real, key=lambda other: abs(other - s))]
            return nearest if view.get("fill") == "edge" else zeros_like(nearest)

        found = {
            "data": stacked([real[s] if s in real else padding(s) for s in times]),
            "mask": [s in real for s in times],
            "first": [s in real and env.episode_start(s) == s for s in times],
        }
        if view["kind"] == "Episodes":
            found["length"] = len(steps)
        for name in view.get("start_fields", ()):
            found["data"][name] = None
            found.setdefault("start", {})[name] = steps[0][name]
        return found

    def possible_draws(self, e, t, n_step=None):
        """Every form in which a draw may give the item at `t`."""
        plain = self.item(e, t, n_step=n_step)
        if self.view["kind"] != "Hindsight":
            return [plain]
        env = self.envs[e]
        reach = range(t, t + len(env.run(t, self.view["horizon"])))
        if self.view.get("strategy") == "episode":
            first = max(env.episode_start(t), env.oldest, t - self.view["horizon"] + 1)
            reach = range(first, reach.stop)
        if not self.has_next_obs:
            if self.window(env, t, self.view)[:n_step][-1]["terminated"]:
                return [plain]
            reach = [s for s in reach if s + 1 < len(env.steps) and not ends(env.steps[s])]
        reach = reach[-1:] if self.view.get("strategy") == "final" else reach
        relabelled = [self.item(e, t, goal=self.achieved(env, s), n_step=n_step) for s in reach]
        return relabelled + ([] if self.view.get("ratio") == 1 else [plain])

    # Writes.

    def frame_room(self):
        stack, episode_length = self.sharing["num_frames"], self.sharing["episode_length"]
        return self.length + stack * (math.ceil(self.length / episode_length) + 3)

    def is_full(self, env):
        if len(env.steps) - env.oldest == self.length:
            return True
        if self.sharing is None or env.oldest == len(env.steps):
            return False
        in_use = env.num_frames - env.frames[env.oldest]
        return in_use + (1 + self.has_next_obs) * self.sharing["num_frames"] > self.frame_room()

    def share_frames(self, env, step):
        stack, part = self.sharing["num_frames"], self.sharing["part"]
        obs, next_obs = part(step["obs"]), part(step["next_obs"])
        is_first = not env.steps or ends(env.steps[-1])
        if self.has_next_obs:
            continues = bool(env.steps) and same(part(env.steps[-1]["next_obs"]), obs)
            shifts = stack == 1 or same(obs[1:], next_obs[:-1])
            env.num_frames += 0 if continues else stack
            env.frames.append(env.num_frames - stack)
            env.num_frames += 1 if shifts else stack
            self.counts["unshared_steps"] += not shifts or not (continues or is_first)
        else:
            shifts = bool(env.steps) and same(part(env.steps[-1]["obs"])[1:], obs[:-1])
            env.num_frames += 1 if shifts else stack
            env.frames.append(env.num_frames - stack)
            self.counts["unshared_steps"] += not (shifts or is_first)
        while env.num_frames - env.frames[env.oldest] > self.frame_room():
            env.oldest += 1

    def evict_early(self, oldest):
        """Only the oldest steps may leave, none may return, and the newest must stay."""
        for env, t in zip(self.envs, oldest.tolist(), strict=True):
            assert env.oldest <= t <= max(len(env.steps) - self.sharing["sure_to_stay"], env.oldest)
            env.oldest = t

    def note_end(self, env):
        is_partial = env.episode_start(len(env.steps) - 1) < env.oldest
        self.counts["lost_episodes"] += self.view["kind"] == "Episodes" and is_partial

    def cut(self, env):
        if env.steps and not ends(env.steps[-1]):
            env.steps[-1]["truncated"] = True
            self.note_end(env)

    def add(self, steps, mask, truncate, priority):
        for e, env in enumerate(self.envs):
            if mask[e] and not self.overwrite and self.is_full(env):
                self.counts["dropped_steps"] += 1
                self.cut(env)
            elif mask[e]:
                if self.sharing is not None:
                    self.share_frames(env, steps[e])
                env.steps.append(copied(steps[e]))
                env.oldest = max(env.oldest, len(env.steps) - self.length)
                if ends(steps[e]):
                    self.note_end(env)
                if priority is not None and self.accepts(priority[e]):
                    self.priorities[e, len(env.steps) - 1] = abs(priority[e])
            if truncate[e] or (not mask[e] and steps and ends(steps[e])):
                self.cut(env)
        self.give_initial_priorities()

    def truncate(self, mask):
        self.add(None, [False] * len(mask), mask, None)

    def clear(self, mask):
        for env in itertools.compress(self.envs, mask):
            if env.steps and not ends(env.steps[-1]):
                env.steps[-1]["truncated"] = True
            env.oldest = len(env.steps)

    def refresh_priorities(self, alpha, eps):
        if self.sampler is None:
            return
        self.sampler = self.sampler | {"alpha": alpha, "eps": eps}
        live = [
            self.priorities.get((e, t), 0)
            for e, env in enumerate(self.envs)
            for t in self.starts(env)
            if self.window(env, t, self.view) and env.history(t, self.view).start >= env.oldest
        ]
        self.largest = max([1.0, *live])

    def accepts(self, priority):
        if self.sampler is None:
            return False
        if not math.isfinite(priority):
            self.counts["rejected_priorities"] += 1
            return False
        self.largest = max(self.largest, abs(priority))
        return True

    def give_initial_priorities(self):
        for e, t in self.drawable() if self.sampler else ():
            initial = self.sampler.get("initial", "max")
            if isinstance(initial, dict):
                steps = self.envs[e].run(t, initial["n_step"])
                total = sum(
                    initial["discount"] ** i * abs(s["reward"]) for i, s in enumerate(steps)
                )
                initial = 1 + initial["scale"] * total ** initial["exponent"]
            self.priorities.setdefault((e, t), self.largest if initial == "max" else initial)

    def live_rows(self, index, mask):
        for row, (e, t) in enumerate(index):
            if mask[row] and e != -1:
                if self.is_stored(e, t):
                    yield row, e, t
                else:
                    self.counts["stale_updates"] += 1

    def update(self, index, priority, mask):
        given = {}
        for row, e, t in self.live_rows(index, mask) if self.sampler else ():
            if self.accepts(priority[row]):
                given[e, t] = max(given.get((e, t), 0), abs(priority[row]))
        self.priorities |= given

    def write_back(self, index, name, values, mask):
        crosses = self.view["kind"] == "Steps" or (
            self.view["kind"] == "Sequences" and self.view.get("boundary", "cross") == "cross"
        )
        for row, e, t in self.live_rows(index, mask):
            env, width = self.envs[e], len(values[row])
            steps = env.steps[t : t + width] if crosses else env.run(t, width)
            for step, value in zip(steps, values[row], strict=False):
                step[name] = value

    def pop(self):
        """The oldest item of each env, or None."""
        popped = []
        for e, env in enumerate(self.envs):
            windows = {t: self.window(env, t, self.view) for t in self.starts(env)}
            live = [t for t, window in windows.items() if window is not None]
            has_item = bool(live) and windows[live[0]] != "pending"
            popped.append(((e, live[0]), self.item(e, live[0])) if has_item else None)
            env.last_popped = live[0] if has_item else env.last_popped
            following = [*live[has_item:], len(env.steps)][0]
            first = env.history(following, self.view).start
            if self.view.get("boundary") == "drop":
                first = max(first, env.episode_start(following))
            env.oldest = max(env.oldest, first)
        return popped
