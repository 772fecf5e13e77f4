import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.skipif(sys.platform != "linux", reason="the script uses Linux's memory limit")
def test_reader_parses_or_rejects_fuzzed_labels():
    script = Path(__file__).parents[2] / "scripts" / "fuzz_labels.py"
    result = subprocess.run([sys.executable, script, "--cases", "600"], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
