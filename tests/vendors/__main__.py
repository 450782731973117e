"""`python -m tests.vendors FOLDER` runs files on OpenVINO and on Arm's VGF, after installing both into the folder.

Their libraries are found through the environment that a process starts with, so pytest runs in one of its own.
"""

import os
import shutil
import subprocess
import sys
from pathlib import Path

PACKAGES = (
    "openvino==2025.4.1",
    "ai_ml_emulation_layer_for_vulkan==0.9.0",
    "ai_ml_sdk_model_converter==0.9.0",
    "tosa-tools==2026.5.0",
    "ml_dtypes==0.5.1",
)
VULKAN = ("mesa-lavapipe", "libvulkan-loader")


def install(packages, vulkan):
    if not shutil.which("micromamba"):
        sys.exit("VGF needs a Vulkan driver from conda-forge. Install micromamba, and put it on the PATH.")
    pip = [sys.executable, "-m", "pip", "install", "--no-deps", "--upgrade", "--target", packages]
    subprocess.run([*pip, *PACKAGES], check=True)
    subprocess.run(
        ["micromamba", "create", "--yes", "--prefix", vulkan, "--channel", "conda-forge", *VULKAN], check=True
    )


def before(variable, *folders):
    return os.pathsep.join(filter(None, [*map(str, folders), os.environ.get(variable)]))


def environment(packages, vulkan):
    layer = packages / "emulation_layer" / "deploy"
    return os.environ | {
        "PYTHONPATH": before("PYTHONPATH", packages),
        "PATH": before("PATH", packages / "bin"),
        "LD_LIBRARY_PATH": before("LD_LIBRARY_PATH", layer / "lib", vulkan / "lib"),
        "OPENVINO_LIB_PATH": str(next(packages.glob("openvino/libs/libopenvino_c.so*"))),
        "VK_DRIVER_FILES": str(next(vulkan.glob("share/vulkan/icd.d/lvp_icd*.json"))),
        "VK_ADD_LAYER_PATH": str(layer / "share" / "vulkan" / "explicit_layer.d"),
        "VK_INSTANCE_LAYERS": "VK_LAYER_ML_Graph_Emulation:VK_LAYER_ML_Tensor_Emulation",
    }


def main(folder, *options):
    folder = Path(folder).resolve()
    packages, vulkan, stamp = folder / "packages", folder / "vulkan", folder / "installed.txt"
    wanted = "\n".join(PACKAGES + VULKAN)
    if not stamp.exists() or stamp.read_text() != wanted:
        install(packages, vulkan)
        stamp.write_text(wanted)
    command = [sys.executable, "-m", "pytest", Path(__file__).with_name("against_eager.py"), *options]
    return subprocess.run(command, env=environment(packages, vulkan), check=False).returncode


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
