import pytest


@pytest.fixture(params=["openssh", "asyncssh"])
def transport(request):
    return request.param
