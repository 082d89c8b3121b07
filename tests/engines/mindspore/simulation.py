"""Lets MindSpore compile for many GPUs on a machine that has none. Nothing can run that way.

Its parallel modes need its GPU plugin, and the plugin needs CUDA's libraries only to load. One
library stands in for them all, and each of its functions answers that there is no device.
"""

import os
import re
import subprocess
from collections import defaultdict
from importlib.util import find_spec
from pathlib import Path

PLUGINS = ("libmindspore_gpu.so.11.6", "gpu/libcuda_ops.so.11")
CUDA_LIBRARY = re.compile(r"lib(?:cu|nvrtc)[a-z]*\.so[.\d]*")
CUDA_FUNCTION = re.compile(r"(__)?(cu[A-Z]|cu(da|fft|blas|solver|sparse|rand|dnn)[A-Z]|nvrtc)")
CUDA_ERROR_NO_DEVICE = 100


def _output(*command):
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout


def build(folder):
    """A CUDA home in a folder. Run it with the Python that has MindSpore; it needs gcc."""
    plugins = [Path(find_spec("mindspore").origin).parent / "lib/plugin" / p for p in PLUGINS]
    home = Path(folder) / "cuda-11.6"
    for part in ("bin", "lib64"):
        (home / part).mkdir(parents=True)
    versions = defaultdict(set)
    for word in _output("nm", "-Du", "--format=just-symbols", *plugins).split():
        name, _, version = word.partition("@")
        if CUDA_FUNCTION.match(name):
            versions[version].add(name)
    functions = sorted(set().union(*versions.values()))
    source, script, library = home / "cuda.c", home / "cuda.map", home / "lib64/libnothing.so"
    source.write_text(
        "".join(f"long {f}() {{ return {CUDA_ERROR_NO_DEVICE}; }}\n" for f in functions)
    )
    script.write_text(
        "".join(f"{v} {{ {'; '.join(own)}; }};\n" for v, own in versions.items() if v)
    )
    _output("gcc", "-shared", "-fPIC", f"-Wl,--version-script={script}", "-o", library, source)
    needed = CUDA_LIBRARY.findall(_output("readelf", "--dynamic", *plugins))
    # MindSpore reads CUDA's version from nvcc and from the names of two libraries.
    for name in {*needed, "libcuda.so.1", "libcudart.so.11.6.55", "libcudnn.so.8.5.0"}:
        (home / "lib64" / name).symlink_to(library.name)
    (home / "bin/nvcc").write_text(
        "#!/bin/sh\necho 'Cuda compilation tools, release 11.6, V11.6.55'\n"
    )
    (home / "bin/nvcc").chmod(0o755)


def environment(folder, devices):
    """The variables under which a process is rank 0 of this many."""
    home = Path(folder) / "cuda-11.6"
    return os.environ | {
        "CUDA_HOME": str(home),
        "LD_LIBRARY_PATH": str(home / "lib64"),
        "MS_SIMULATION_LEVEL": "0",
        "RANK_SIZE": str(devices),
        "RANK_ID": "0",
        "OMPI_COMMAND": "python",
        "PMIX_RANK": "0",
        "GLOG_v": "3",
    }
