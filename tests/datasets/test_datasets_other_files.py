"""Loading an HDF5 file opens no other file that it names."""

import numpy as np
import pytest

from jaxreplay import datasets

h5py = pytest.importorskip("h5py")


@pytest.fixture(params=["external", "virtual", "virtual without its source", "link"])
def path(request, tmp_path):
    """A file whose `action` is elsewhere."""
    other = tmp_path / "other.h5"
    with h5py.File(other, "w") as file:
        file["secret"] = np.uint8([7, 8])
    with h5py.File(tmp_path / "data.h5", "w") as file:
        file.update({"obs": [0, 1], "done": [0, 1]})
        if request.param == "external":
            file.create_dataset("action", (2,), "u1", external=str(other))
        elif request.param == "link":
            file["action"] = h5py.ExternalLink(str(other), "secret")
        else:
            layout = h5py.VirtualLayout((2,), "u1")
            layout[:] = h5py.VirtualSource(str(other), "secret", (2,))
            file.create_virtual_dataset("action", layout)
    if request.param == "virtual without its source":
        other.unlink()
    return tmp_path / "data.h5"


def test_it_is_refused_however_the_file_is_given(path):
    with h5py.File(path) as file:
        for source in (path, [path], file, {"data": file}):
            with pytest.raises(ValueError, match=r"action` in .*other file.*action': None"):
                datasets.load(source, ends="terminated")
    with pytest.raises(ValueError, match=r"`action` in .*other file"):
        next(datasets.stream(path.parent, shards=0, ends="terminated", progress=False))


def test_the_rest_loads_without_it(path):
    with h5py.File(path) as file:
        for source in (path, file):
            steps = datasets.load(source, ends="terminated", rename={"action": None})
            assert (steps["obs"].tolist(), "action" in steps) == ([0, 1], False)


@pytest.mark.parametrize("path", ["external", "virtual"], indirect=True)
def test_a_dict_of_open_data_sets(path):
    with h5py.File(path) as file:
        arrays = dict(file)
        with pytest.raises(ValueError, match=r"`action` in .*other file"):
            datasets.load(arrays, ends="terminated")
        del arrays["action"]
        assert datasets.load(arrays, ends="terminated")["obs"].tolist() == [0, 1]


def test_a_soft_link_is_not_followed_through_another_file(tmp_path):
    """If it were, the missing file would make it a link that leads nowhere."""
    with h5py.File(tmp_path / "data.h5", "w") as file:
        file.update({"obs": [0, 1], "done": [0, 1], "action": h5py.SoftLink("metadata/./far/x")})
        file["metadata/far"] = h5py.ExternalLink("missing.h5", "/")
    with pytest.raises(ValueError, match=r"`action` in .* another file, missing\.h5"):
        datasets.load(tmp_path / "data.h5", ends="terminated")
