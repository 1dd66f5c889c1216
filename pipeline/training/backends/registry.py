"""Back ends are imported by name, so that an edit to one changes no key of a run without it."""

from pipeline.devices.native.library import load_in_background
from pipeline.store.code import ROOT
from pipeline.store.jobs import Job

KEYED = False

BACKENDS = {
    "torch": "pipeline.training.backends.torch_backend:TorchBackend",
    "mezo": "pipeline.training.backends.mezo:MezoBackend",
    "jax": "pipeline.training.backends.jax_backend:JaxBackend",
}
NATIVE = {
    "torch": "pipeline.training.backends.native:NativeBackend",
    "mezo": "pipeline.training.backends.native_mezo:NativeMezoBackend",
}
"""Each takes the place of that back end where it can, and reads and writes the same checkpoints."""


def compile_native_step(job: Job) -> None:
    """In the background: while the data is prepared, or else while PyTorch is imported. It takes seconds."""
    sources = [ROOT / name for name in job.code if name.endswith(("/step.cpp", "/updates.cpp"))]
    if sources and job.options["device"] in ("auto", "cpu") and job.options[job.stage]["kernels"] != "torch":
        load_in_background(sources)
