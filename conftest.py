"""Set-up for the tests and for the examples in docstrings."""

import os
import signal

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxreplay
from jaxreplay._src.base import platforms

# Where the `chips` extra is installed, its TPU library would ask a cloud server about the machine.
os.environ["TPU_SKIP_MDS_QUERY"] = "1"
jax.config.update("jax_num_cpu_devices", 4)
signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job starts with it ignored.

FORMS = dict(platforms.BY_NAME)


def pytest_addoption(parser):
    parser.addoption("--form", choices=list(FORMS), help="lay out every state as for this platform")
    parser.addoption("--optimize", action="store_true", help="compile as in users' programs")


def pytest_configure(config):
    # The suite compiles thousands of small programs, and runs each for microseconds.
    jax.config.update("jax_disable_most_optimizations", not config.getoption("--optimize"))
    if name := config.getoption("--form"):
        platforms.BY_NAME[jax.default_backend()] = FORMS[name]


@pytest.fixture
def use_form(monkeypatch):
    """A function after which new states are laid out as for the named platform."""
    return lambda name: monkeypatch.setitem(platforms.BY_NAME, jax.default_backend(), FORMS[name])


@pytest.fixture(params=list(FORMS))
def form(request, use_form):
    """Runs a test once in each platform's form."""
    use_form(request.param)
    return request.param


@pytest.fixture(autouse=True)
def _doctest_names(doctest_namespace):
    doctest_namespace.update(jax=jax, jnp=jnp, np=np, jaxreplay=jaxreplay)


@pytest.fixture
def optimizing_compiler(request, use_form):
    """For tests of what the compiler does in users' programs, which have their device's form."""
    use_form(jax.default_backend())
    jax.config.update("jax_disable_most_optimizations", False)
    yield
    jax.config.update("jax_disable_most_optimizations", not request.config.getoption("--optimize"))
