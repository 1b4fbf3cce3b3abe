"""Compiles for an H100 and for a TPU v5e with neither present, and reads what that would cost.

It needs the `chips` extra: Python 3.12 or newer, on x86-64 Linux. Nothing is run.
"""

import functools
import os
import re

import jax
import numpy as np
from jax.experimental import topologies

from jaxreplay._src.find_copies.hlo import NO_WORK, HloModule

# The H100 SXM's figures, in the form of XLA's `GpuTargetConfigProto`.
_H100 = {
    "cuda_compute_capability": "{ major: 9 feature_extension: ACCELERATED_FEATURES }",
    "driver_version": '"13.0.0"',
    "runtime_version": '"13.0.0"',
    "core_count": 132,
    "fpus_per_core": 128,
    "clock_rate_ghz": 1.98,
    "device_memory_size": 84_942_979_072,
    "memory_bandwidth": 3_352_320_000_000,
    "l2_cache_size": 50 * 2**20,
    "shared_memory_per_block": 48 * 2**10,
    "shared_memory_per_block_optin": 227 * 2**10,
    "shared_memory_per_core": 228 * 2**10,
    "registers_per_block_limit": 2**16,
    "registers_per_core_limit": 2**16,
    "threads_per_warp": 32,
    "threads_per_block_limit": 1024,
    "threads_per_core_limit": 2048,
    "thread_dim_limit_x": 1024,
    "thread_dim_limit_y": 1024,
    "thread_dim_limit_z": 64,
    "block_dim_limit_x": 2**31 - 1,
    "block_dim_limit_y": 2**16 - 1,
    "block_dim_limit_z": 2**16 - 1,
}


def use_no_real_chip():
    """Call this before JAX starts a backend."""
    # Without the first, the TPU library asks a cloud metadata server which machine it is on. The
    # next two are the answers that it would want.
    os.environ["TPU_SKIP_MDS_QUERY"] = "1"
    os.environ["TPU_ACCELERATOR_TYPE"] = "v5litepod-4"
    os.environ["TPU_WORKER_HOSTNAMES"] = "localhost"
    os.environ["TPU_LOG_DIR"] = "disabled"
    os.environ["ALLOW_MULTIPLE_LIBTPU_LOAD"] = "1"
    jax.config.update("jax_platforms", "cpu")


@functools.cache
def device(platform):
    """A device of "gpu" or "tpu" that can be compiled for, but runs nothing."""
    use_no_real_chip()
    if platform == "tpu":
        return topologies.get_topology_desc("v5e:2x2", "tpu").devices[0]
    figures = " ".join(f"{name}: {value}" for name, value in _H100.items())
    target = (
        'platform_name: "CUDA" device_description_str: "NVIDIA H100 80GB HBM3" '
        f"dnn_version_info {{ major: 9 minor: 10 }} gpu_device_info {{ {figures} }}"
    )
    found = topologies.get_topology_desc("h100", "cuda", target_config=target, topology="1x1x1")
    return found.devices[0]


def placed_on(platform, tree):
    """The shapes of `tree`, marked as being on that chip."""
    mesh = jax.sharding.Mesh(np.array([device(platform)]), ("chip",))
    sharding = jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec())
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), tree)


def compiled_for(platform, function, *args):
    """`function`, with its first argument donated."""
    return jax.jit(function, donate_argnums=0).lower(*placed_on(platform, args)).compile()


def launches(compiled):
    """The kernels and copies in one call: a loop's for each trip, and a branch's longest way."""
    program = HloModule(compiled.as_text())

    def of_body(name):
        return sum(map(of_instruction, program.bodies[name]))

    def of_instruction(instruction):
        if instruction.opcode == "while":
            trips = re.search(r'"known_trip_count":\{"n":"(\d+)"', instruction.attributes)
            if not trips:
                raise ValueError("A loop of unknown length makes a GPU wait for the host.")
            return int(trips[1]) * of_body(instruction.callees[0])
        if instruction.opcode == "conditional":
            return 1 + max(map(of_body, instruction.callees))
        if instruction.opcode == "call":
            return of_body(instruction.callees[0])
        return int(instruction.opcode not in NO_WORK)

    return of_body(program.entry)


def bytes_accessed(function, *args):
    """XLA's estimate before it joins operations into kernels, so every value in between counts.

    That makes it an upper bound. The estimate after compiling needs a real GPU.
    """
    return jax.jit(function).lower(*args).cost_analysis()["bytes accessed"]
