import pytest

from snakelm.testing import FamilyContract
from tests.models.families import ARCHS


class TestEveryFamily(FamilyContract):
    @pytest.fixture(autouse=True, params=ARCHS)
    def family(self, request):
        self.model = {"arch": request.param, "size": "micro"}
