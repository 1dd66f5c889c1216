import pytest

from pipeline.devices.finding import pick_device
from snakelm.testing import FamilyContract
from tests.models.families import ARCHS, SMALLEST


class TestEveryFamily(FamilyContract):
    @pytest.fixture(autouse=True, params=ARCHS)
    def family(self, request):
        self.model = {"arch": request.param, "size": "micro"} | SMALLEST.get(request.param, {})
        self.device = str(pick_device(request.config.getoption("--device")))
