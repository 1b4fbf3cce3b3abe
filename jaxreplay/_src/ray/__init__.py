"""Writers on other machines.

The handle is an ordinary one. Its channel leads to a `forwarder`, a thread in the actor's process,
which passes rows through Ray to a `relay` on the learner's node. The relay's channel is just as
long, and a row's place in the first is freed only when the learner has taken it from the second.
So no more rows are in transit than from a local writer, and the relay always has room for them.
"""

from jaxreplay._src.base import PyTree
from jaxreplay._src.datasets.common import import_optional

ray: PyTree = import_optional("ray", "ray", "`jaxreplay.ray`")
