"""Set-up for the tests and for the examples in docstrings."""

import contextlib
import functools
import gc
import os
import signal

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax._src import compiler

import jaxreplay
from jaxreplay._src.base.jax_internals import HAS_FFI, HAS_MESHES
from jaxreplay._src.buffer import sharded
from jaxreplay._src.compute import platforms
from jaxreplay._src.kernel import availability

# Where the `chips` extra is installed, its TPU library would ask a cloud server about the machine.
os.environ["TPU_SKIP_MDS_QUERY"] = "1"
# Several processes may share a GPU, so none may take most of its memory as it starts.
os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
if hasattr(jax.config, "jax_num_cpu_devices"):
    jax.config.update("jax_num_cpu_devices", 4)
else:
    os.environ["XLA_FLAGS"] = "--xla_force_host_platform_device_count=4"
jax.config.update("jax_threefry_partitionable", True)  # So a seed means the same on every version.
signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job starts with it ignored.

LAYOUTS = dict(platforms.BY_NAME)

if not HAS_MESHES:
    collect_ignore_glob = ["tests/*/test_sharded*.py", "jaxreplay/_src/buffer/sharded.py"]


def pytest_addoption(parser):
    parser.addoption("--device", choices=list(LAYOUTS), default="cpu", help="where the tests run")
    parser.addoption(
        "--layout", choices=list(LAYOUTS), help="lay out every state as for this platform"
    )
    parser.addoption(
        "--exchange", help="a folder in which runs on several versions of JAX share files"
    )
    parser.addoption("--optimize", action="store_true", help="compile as in users' programs")


def pytest_configure(config):
    if not config.getoption("--optimize"):
        compile_quickly(config)
    use_device(config.getoption("--device"))
    if name := config.getoption("--layout"):
        platforms.BY_NAME[jax.default_backend()] = LAYOUTS[name]
    # Tracing makes many small objects, and Python would spend much of its time collecting them.
    gc.freeze()
    gc.set_threshold(50_000, 20, 100)


def use_device(platform):
    """Most tests expect four CPU devices. Those run for a GPU must not fall back to them unseen."""
    if platform == "cpu":
        os.environ["JAX_PLATFORMS"] = "cpu"  # For the processes that tests start.
        jax.config.update("jax_platforms", "cpu")
    elif jax.default_backend() != platform:
        raise pytest.UsageError(
            f"JAX's default device is a {jax.default_backend()}, not a {platform}."
        )


def compile_quickly(config):
    """The suite compiles thousands of small programs, and runs each for microseconds."""
    jax.config.update("jax_disable_most_optimizations", True)
    if jax.__version_info__ < (0, 10):  # The rest needs a recent compiler.
        return
    # Splitting a small program among threads takes longer than compiling it whole.
    flags = os.environ.get("XLA_FLAGS", "")
    os.environ["XLA_FLAGS"] = f"--xla_cpu_parallel_codegen_split_count=1 {flags}".strip()
    # One cache for each worker, since JAX may read an entry that another is still writing.
    cache = config.cache.mkdir(f"compiled-{os.environ.get('PYTEST_XDIST_WORKER', 'main')}")
    jax.config.update("jax_compilation_cache_dir", str(cache))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    if jax.__version_info__ < (0, 11):
        # This version still has an older code generator, which takes a third less time. XLA_FLAGS
        # would also force it on the tests that need the compiler as users have it.
        usual = compiler.get_compile_options

        def with_older_generator(*args, env_options_overrides=None, **options):
            if jax.config.values["jax_disable_most_optimizations"]:
                older = {"xla_cpu_use_fusion_emitters": False}
                env_options_overrides = older | (env_options_overrides or {})
            return usual(*args, env_options_overrides=env_options_overrides, **options)

        compiler.get_compile_options = with_older_generator


@pytest.hookimpl(tryfirst=True)  # Before `-m` selects.
def pytest_collection_modifyitems(items):
    seen = set()
    for item in items:
        if item.get_closest_marker("slow_after_first"):
            function = item.nodeid.partition("[")[0]
            if function in seen:
                item.add_marker("slow")
            seen.add(function)


@pytest.fixture(autouse=True, scope="module")
def _free_compiled_programs():
    """Each holds memory mappings, and a process crashes when it has used up Linux's 65,530."""
    yield
    jax.clear_caches()


@pytest.fixture(autouse=True)
def _skip_sharded_on_old_jax(monkeypatch):
    if not HAS_MESHES:
        monkeypatch.setattr(sharded, "require_meshes", lambda _: pytest.skip("needs a newer JAX"))


@pytest.fixture
def use_layout(monkeypatch):
    """A function after which new states are laid out as for the named platform."""
    return lambda name: monkeypatch.setitem(platforms.BY_NAME, jax.default_backend(), LAYOUTS[name])


@pytest.fixture(params=list(LAYOUTS))
def layout(request, use_layout):
    """Runs a test once in each platform's layout."""
    use_layout(request.param)
    return request.param


@pytest.fixture
def kernel(monkeypatch, use_layout):
    """The native kernel, switched on. With a JAX that it knows, the install must have built it."""
    if not HAS_FFI or jax.default_backend() != "cpu":
        pytest.skip("needs a newer JAX, and a CPU")
    use_layout("cpu")
    monkeypatch.setenv("JAXREPLAY_NATIVE", "1")
    found = availability.current()
    assert not isinstance(found, str), found
    return found


@pytest.fixture(params=["fastest", "baseline"])
def each_build(request, kernel, monkeypatch):
    """Runs a test with the kernel's build for this processor, and with the one for any."""
    if request.param == "baseline":
        monkeypatch.setattr(
            availability, "connect", functools.partial(availability.connect, "baseline")
        )
    return availability.current()


@pytest.fixture
def on_path(request, monkeypatch):
    """`with on_path("kernel", "Sample")` checks that the code inside reaches that operation.

    With `"jax"`, it turns the kernel off, and checks that the code reaches none.
    """

    def calls():
        found = availability.connect()
        return {} if isinstance(found, str) else found.calls()

    @contextlib.contextmanager
    def running_on(path, *operations):
        if path == "kernel":
            request.getfixturevalue("kernel")
        with monkeypatch.context() as patch:
            patch.setenv("JAXREPLAY_NATIVE", "1" if path == "kernel" else "0")
            before = calls()
            yield
        reached = {name for name, number in calls().items() if number > before[name]}
        assert reached >= set(operations) if path == "kernel" else not reached

    return running_on


@pytest.fixture(autouse=True)
def _doctest_names(doctest_namespace):
    doctest_namespace.update(jax=jax, jnp=jnp, np=np, jaxreplay=jaxreplay)


@pytest.fixture
def optimizing_compiler(request, use_layout):
    """For tests of what the compiler does in users' programs, which have their device's layout."""
    use_layout(jax.default_backend())
    jax.config.update("jax_disable_most_optimizations", False)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 1e9)
    yield
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    jax.config.update("jax_disable_most_optimizations", not request.config.getoption("--optimize"))
