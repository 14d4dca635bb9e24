"""Runs clang-tidy on every C file of a build, several at a time: tidy.py BUILD JOBS"""

import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path


def main(build: str, jobs: str) -> int:
    commands = json.loads((Path(build) / "compile_commands.json").read_text())
    sources = {command["file"] for command in commands if command["file"].endswith(".c")}
    files = sorted(file for file in sources if not Path(file).is_relative_to(Path(build).resolve()))  # not generated

    def is_tidy(file: str) -> bool:
        done = subprocess.run(["clang-tidy", "--quiet", "-p", build, file], capture_output=True, text=True)
        if done.returncode:
            print(done.stdout or done.stderr, flush=True)
        return done.returncode == 0

    with ThreadPoolExecutor(int(jobs)) as pool:
        n_tidy = sum(pool.map(is_tidy, files))
    print(f"clang-tidy: {n_tidy} of {len(files)} files are clean")
    return 0 if files and n_tidy == len(files) else 1


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
