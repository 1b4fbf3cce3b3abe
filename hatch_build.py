"""Builds the native kernel along with the package. Without a C compiler, the package lacks it."""

import runpy
import subprocess
import tempfile
from pathlib import Path

from hatchling.builders.hooks.plugin.interface import BuildHookInterface
from packaging import tags

KERNEL = "jaxreplay/_src/kernel"


class KernelHook(BuildHookInterface):
    def initialize(self, version, build_data):
        build = runpy.run_path(str(Path(self.root, KERNEL, "build.py")))
        self.scratch = tempfile.TemporaryDirectory()
        folder = Path(self.root, KERNEL) if version == "editable" else Path(self.scratch.name)
        try:
            built = [build["compile_into"](folder, name) for name in build["INSTRUCTIONS"]]
        except (OSError, subprocess.CalledProcessError) as error:
            self.app.display_warning(f"Installing without the native kernel: {error}")
            return
        if version != "editable":
            build_data["force_include"] |= {str(path): f"{KERNEL}/{path.name}" for path in built}
            # It calls nothing of Python's, so one wheel serves every version.
            platform = next(tag for tag in tags.platform_tags() if "manylinux" not in tag)
            build_data |= {"pure_python": False, "tag": f"py3-none-{platform}"}

    def finalize(self, version, build_data, artifact_path):
        self.scratch.cleanup()
