import os
import signal
import subprocess
import sys

import pytest

SCRIPT = """
import signal, sys, tempfile
from fastmb import cli
from fastmb.storage.files import write_atomically

def run_command(prog_name):
    with write_atomically("output.csv") as temp_path, tempfile.TemporaryDirectory():
        temp_path.write_text("partial")
        signal.raise_signal(int(sys.argv[1]))

signal.signal(signal.SIGHUP, signal.SIG_DFL)
cli.app = run_command
cli.main()
"""


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP])
def test_cli_termination_signal_leaves_no_temporary_files(tmp_path, number):
    (output := tmp_path / "output.csv").write_text("old")
    environment = os.environ | {"TMPDIR": str(tmp_path), "PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, "-c", SCRIPT, str(int(number))]
    assert subprocess.run(command, cwd=tmp_path, env=environment, check=False).returncode == -number
    assert list(tmp_path.iterdir()) == [output]
    assert output.read_text() == "old"
