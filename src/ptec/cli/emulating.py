"""`ptec setup-arm`."""

from ptec.cli.terminal import progress, say
from ptec.runtime import emulator


def setup_arm() -> None:
    """Install the emulator for `check --cpu`, in about 1 GB of the user's cache."""
    with progress("Setting up") as show:
        emulator.install(show)
    say(f"ExecuTorch {emulator.RELEASE} for Arm is ready in {emulator.folder()}")
