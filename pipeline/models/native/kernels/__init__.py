"""The C++ kernels. `layers.h`, `attention.h` and `head.h` have those of the step."""

from pathlib import Path

STEP_SOURCE = Path(__file__).with_name("step.cpp")
DECODING_SOURCE = Path(__file__).with_name("decoding.cpp")
