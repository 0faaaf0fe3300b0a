"""Importing realatm disables the telemetry of ONNX Runtime."""

import os
import subprocess
import sys

import pytest


@pytest.mark.parametrize("module", ["realatm.cli", "realatm.restoration.export"])
def test_telemetry_is_disabled_before_onnx_runtime_is_imported(module):
    program = f"""
import os, sys
def exit_on_import(event, arguments):  # before ONNX Runtime can start
    if event == "import" and arguments[0].startswith("onnxruntime"):
        print(os.environ.get("ORT_DISABLE_TELEMETRY"), flush=True)
        os._exit(0)
sys.addaudithook(exit_on_import)
import {module}
import onnxruntime
"""
    environment = {name: value for name, value in os.environ.items() if name != "ORT_DISABLE_TELEMETRY"}
    result = subprocess.run(
        [sys.executable, "-c", program], capture_output=True, text=True, timeout=300, env=environment
    )
    assert result.stdout == "1\n"
