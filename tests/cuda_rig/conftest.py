import pytest

from tests.cuda_rig import bare, gpu


@pytest.fixture(autouse=True)
def context():
    """A current context, as a test of the rig needs; afterwards, none, and no fault left behind."""
    gpu.activate()
    bare.cu.Init(0)
    bare.cu.CtxPushCurrent(bare.cu.DevicePrimaryCtxRetain(0))
    yield
    if gpu.simulated:
        gpu.recover()
    bare.cu.CtxPopCurrent()
