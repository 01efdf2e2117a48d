"""Runs a command whose Python processes all have the simulated device, then checks their launches."""

import argparse
import os
import subprocess
import sys
import tempfile

from tests.simdev import launches, native, startup


def main():
    parser = argparse.ArgumentParser("python -m tests.simdev", description=__doc__)
    parser.add_argument("--rules", choices=startup.RULES, default="nccl")
    parser.add_argument("command", nargs=argparse.REMAINDER, help="without one, only build the device")
    arguments = parser.parse_args()
    if not arguments.command:
        print(native.build())
        return 0
    with tempfile.TemporaryDirectory() as folder:
        variables = startup.environment(arguments.rules) | {launches.FOLDER_VARIABLE: folder}
        status = subprocess.run(arguments.command, env=os.environ | variables).returncode
        try:
            launches.check(folder)
        except launches.Violation as violation:
            return f"simdev: {violation}"
    return status


sys.exit(main())
