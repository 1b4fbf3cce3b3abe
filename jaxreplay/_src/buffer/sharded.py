"""A buffer whose envs are split over the devices of a mesh."""

import dataclasses
import functools
import math

from jax.sharding import Mesh

from jaxreplay._src.base import PyTree, static
from jaxreplay._src.base.display import Row, Summarized
from jaxreplay._src.base.jax_internals import require_meshes
from jaxreplay._src.base.settings import settings
from jaxreplay._src.buffer.buffer import Buffer
from jaxreplay._src.buffer.engine import Engine
from jaxreplay._src.buffer.methods import BufferMethods, engine_of


@settings
class Sharded(BufferMethods, Summarized):
    """A `Buffer` whose envs are split over a mesh axis. It has the same methods.

    Indices, counts, `probability` and `weight` are those of the whole buffer. Each device adds
    its own envs' steps, and samples an equal part of each batch from them, so only a few scalars
    pass between devices. The batch comes back sharded along its first axis, and its size must be
    a multiple of the mesh axis. `replace=False` and `stratified` apply to each device's part.

    A device with few items still fills its part, and one with none leaves it invalid.
    `probability` accounts for that, and with `beta=1` the importance weights correct it. With
    `Uniform`, `beta` defaults to 1, so weights are 1 while the devices hold equal numbers of items.

    `get`, `episode_span`, `update_priorities` and `write_back` stay on each device when given a
    sampled batch's own `index`. Any other index, such as one that was built, sliced, returned from
    `jit`, or passed through a `Mixture` or a `Stateful`, is first sent to all devices. `epoch`
    shuffles over all devices, so its rows move between them.

    Attributes:
      buffer: the whole buffer. Its `num_envs` must be a multiple of the size of `axis`.
      mesh: a `jax.sharding.Mesh`, with explicit or automatic axes.
      axis: the name of a mesh axis, or a tuple of names. The state is replicated along the others.

    Examples:
      >>> mesh = jax.make_mesh((2,), ("data",))
      >>> buffer = jaxreplay.Sharded(jaxreplay.Buffer(1000, num_envs=4), mesh, "data")
      >>> state = buffer.add(buffer.init(0.0), jnp.arange(4.0))
      >>> buffer.sample(state, jax.random.key(0), 64).data.addressable_shards[0].data.shape
      (32,)
    """

    buffer: Buffer
    mesh: Mesh = static()
    axis: str | tuple[str, ...] = static()

    def __post_init__(self) -> None:
        require_meshes("`Sharded`")
        if not isinstance(self.buffer, Buffer):
            raise ValueError(f"`buffer` must be a `Buffer`, got {self.buffer!r:.80}.")
        if not isinstance(self.mesh, Mesh):
            raise ValueError(f"`mesh` must come from `jax.make_mesh`, got {self.mesh!r:.80}.")
        if not self._axes or any(name not in self.mesh.axis_names for name in self._axes):
            raise ValueError(f"`axis` must be among {self.mesh.axis_names}, got {self.axis!r}.")
        self._engine.per_device("num_envs", self.buffer.num_envs)

    @property
    def _axes(self) -> tuple[str, ...]:
        return self.axis if isinstance(self.axis, tuple) else (self.axis,)

    @functools.cached_property
    def _engine(self) -> Engine:
        local, size = engine_of(self.buffer), math.prod(self.mesh.shape[n] for n in self._axes)
        signature = *local.signature, ("shards", f"{size} on {self._axes}")
        on_mesh: PyTree = {"mesh": self.mesh, "mesh_axes": self._axes, "num_shards": size}
        return dataclasses.replace(local, signature=signature, **on_mesh)

    def _summary(self) -> tuple[str, list[Row]]:
        title, rows = self.buffer._summary()
        return f"Sharded {title}", [*rows, ("axis", f"{self.axis!r} of {dict(self.mesh.shape)}")]
