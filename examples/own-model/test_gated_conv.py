from snakelm.testing import FamilyContract


class TestGatedConv(FamilyContract):
    model = {"arch": "gated_conv:GatedConvSettings", "layers": 2, "width": 64}
