"""A codec that stores each frame of stacked observations once."""

import dataclasses

import jax

from jaxreplay._src.base import static
from jaxreplay._src.base.settings import boolean, settings, whole_number
from jaxreplay._src.steps import path_of, show
from jaxreplay._src.storage import BaseCodec, Column, FrameStream, Stacking


@settings
class FrameStack(BaseCodec):
    """Stores each frame of stacked observations once, and returns the stacks bit for bit.

    Add whole stacks, as DQN's Atari preprocessing makes them ([Mnih et al.,
    2013](https://arxiv.org/abs/1312.5602)). A codec on `obs` covers `next_obs` too. A stack that
    doesn't follow on from the one before is stored in full, so any padding at a reset comes back
    exactly. A wrong `axis` or order never changes a value, but evicts steps early. `Stateful`
    refuses it, and inside `jit` it shows in `stats(state)["unshared_steps"]`.

    Attributes:
      num_frames: the number of frames in a stack.
      axis: the axis of one observation along which the frames are joined. A frame may have several
        channels there, as three RGB frames do in `(9, H, W)`.
      newest_first: whether the newest frame is at position 0.
      episode_length: the buffer holds its full capacity while episodes average at least this many
        steps. With shorter ones, the oldest steps are evicted early.

    Examples:
      >>> buffer = jaxreplay.Buffer(100_000, codecs={"obs": jaxreplay.FrameStack(4)})
      >>> stack = jax.ShapeDtypeStruct((4, 84, 84), jnp.uint8)
      >>> buffer.spec({"obs": stack, "next_obs": stack}, 32).nbytes // 100_000  # A frame is 7056.
      7351
    """

    num_frames: int = static(whole_number)
    _: dataclasses.KW_ONLY
    axis: int = static(whole_number, minimum=-32, default=0)
    newest_first: bool = static(boolean, default=False)
    episode_length: int = static(whole_number, default=100)

    joins_next = True
    _saved_as = "FrameStack num_frames axis newest_first episode_length"

    def _check(self, name: str, shape: tuple[int, ...], is_alone: bool) -> None:
        plain = [axis for axis, size in enumerate(shape) if size == self.num_frames]
        rgb = [axis for axis, size in enumerate(shape) if size == 3 * self.num_frames]
        fitting = plain + (rgb if len(shape) >= 3 else [])
        if is_alone and not fitting:
            # A multiple may be a coincidence, as 84 is of 4, so only the smallest one counts.
            least = min((size for size in shape if size % self.num_frames == 0), default=None)
            fitting = [axis for axis, size in enumerate(shape) if size == least]
        if -len(shape) <= self.axis < len(shape) and self.axis % len(shape) in fitting:
            return
        raise ValueError(
            f"FrameStack needs `{name}` to have size {self.num_frames} on axis {self.axis}, or "
            f"that times a frame's channels, got shape {shape}. "
            + (
                f"Pass `axis={fitting[0]}`."
                if fitting
                else "Set `num_frames` and `axis` to match, or give the codec to the stacked "
                "part alone, by its path: `('obs', 'pixels')`."
            )
        )

    def apply(self, column: Column) -> Column:
        leaves = jax.tree_util.tree_leaves_with_path(column.transform.spec)
        for keys, leaf in leaves:
            self._check(show(column.paths[0] + path_of(keys)), leaf.shape, len(leaves) == 1)
        stacking = Stacking(self.num_frames, self.axis, self.newest_first)
        return FrameStream.on(column, stacking, self.episode_length)
