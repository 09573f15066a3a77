"""Makes every copy of an environment keep its compiled modules in one shared folder.

Each job gets its own copy of the environment and loses it at the end. Without this, every job would
compile PyTorch again. Python checks a compiled module against its source, so sharing is safe.
"""

import os
import sys


def main(environment: str, shared: str) -> None:
    for folder, folders, files in os.walk(environment):
        if "__pycache__" in folders or not any(name.endswith(".py") for name in files):
            continue
        target = os.path.join(shared, os.path.relpath(folder, environment))
        os.makedirs(target, exist_ok=True)
        os.symlink(target, os.path.join(folder, "__pycache__"))


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2])
