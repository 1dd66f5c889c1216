"""The C++ kernels. `step.cpp` and `decoding.cpp` have those that most models need.

Each other source is an add-on. It is compiled only for a model that calls one of its kernels, once for each of the two.
"""

from dataclasses import dataclass
from pathlib import Path

from pipeline.devices.native.library import Library, load_library

FOLDER = Path(__file__).parent
STEP_SOURCE = FOLDER / "step.cpp"
DECODING_SOURCE = FOLDER / "decoding.cpp"


@dataclass(frozen=True)
class KernelSet:
    """The library of the step or that of decoding, with its add-ons."""

    library: Library
    is_decoding: bool

    def add_on(self, name: str) -> Library:
        return load_library([FOLDER / f"{name}.cpp"], (*self.library.target, *["-DDECODING"] * self.is_decoding))

    def address(self, kernel: str) -> int | None:
        add_on, _, function = kernel.rpartition(".")
        return (self.add_on(add_on) if add_on else self.library).address(function)
