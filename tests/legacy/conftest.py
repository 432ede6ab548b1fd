import pytest
from legacy_support import in_fresh_session

import braidflow as flow


@pytest.fixture(autouse=True)
def fresh_session():
    flow.clear_default_session()
    yield
    flow.clear_default_session()


@pytest.fixture(params=["one process", "two ranks"])
def on_two_devices(request, device):
    """Run a check in a session with two devices: in this process, and on two real ranks."""

    def run(check, *args):
        if request.param == "two ranks":
            return request.getfixturevalue("two_ranks")(in_fresh_session, check, *args)
        return [in_fresh_session(check, *args)]

    return run
