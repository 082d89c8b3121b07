"""Export a plan, and read it back."""

import pytest

from tests.engines.launch import reading


@pytest.fixture
def export(command, tmp_path):
    """Gives the settings as they are read back, or else the error; and standard error."""

    def run(plan, framework, status=0, layers=2):
        plan.save(tmp_path / "plan.json")
        path = tmp_path / framework
        path.unlink(missing_ok=True)
        code, output, errors = command(
            "export", tmp_path / "plan.json", "--to", framework, "--output", path
        )
        assert (code, output, path.exists()) == (status, "", status == 0), errors
        if status:
            return errors
        assert all(f"# {line}\n" in path.read_text() for line in errors.splitlines())
        devices = plan._context.cluster.devices
        return getattr(reading, framework)(path, devices, layers), " ".join(errors.split())

    return run
