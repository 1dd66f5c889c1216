"""MeZO on a CPU, with its two forward passes in the native kernels. Ternary weights multiply in integers."""

from pipeline.models.abilities import Ternary
from pipeline.models.base import LanguageModel
from pipeline.models.native.step import NativeStep
from pipeline.models.native.trial import check_step, network_of
from pipeline.models.native.weights import Matmul
from pipeline.training.backends.mezo import MezoBackend
from pipeline.training.backends.native import NativeModel, dense_parameters, step_library, workers_for
from pipeline.training.objectives import ModelWithLoss


class NativeMezoBackend(MezoBackend):
    holds_micro_batch = False

    @staticmethod
    def check(model: LanguageModel, length: int, threads: int = 1) -> str:
        """As in `NativeBackend`, but without the memory for gradients."""
        network_of(model)
        check_step(model, step_library(), length, threads, gradients=False)
        return step_library().instructions

    def _prepare(self) -> None:
        super()._prepare()
        self.matmul = Matmul()
        self._model_with_loss = self._with_loss(self.matmul)
        if isinstance(self._model, Ternary):
            # A perturbation flips many weights, beside which the rounding of activations is nothing.
            self._perturbed = self._with_loss(Matmul(int8=True))

    def scorer_for(self, model: LanguageModel, matmul: Matmul = Matmul()) -> NativeModel:  # noqa: B008
        threads = self._runtime.threads
        workers = threads if matmul.int8 else workers_for(dense_parameters(model), threads)
        step = NativeStep(network_of(model.eval()), step_library(), matmul, threads=threads, workers=workers)
        return NativeModel(model, step)

    def _with_loss(self, matmul: Matmul) -> ModelWithLoss:
        return ModelWithLoss(self.scorer_for(self._model, matmul), self._objective)
