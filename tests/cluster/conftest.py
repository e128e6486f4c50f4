import pytest
from running import Running


@pytest.fixture
def begin(tmp_path):
    """Starts a program that the test will talk to."""
    started = []

    def begin(*command, **options):
        started.append(Running(command, tmp_path, **options))
        return started[-1]

    yield begin
    for running in started:
        running.process.kill()
        running.process.wait()
