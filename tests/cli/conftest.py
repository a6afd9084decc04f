import pytest

from taskdata.cli.main import main


@pytest.fixture
def command(capsys):
    """Runs `taskdata` in this process. It gives what was printed, or the error if `code` is 2."""

    def run(*arguments, code=0):
        capsys.readouterr()
        returned = main([str(argument) for argument in arguments])
        printed, run.logged = capsys.readouterr()
        assert returned == code, printed + run.logged
        return run.logged if code == 2 else printed

    return run
