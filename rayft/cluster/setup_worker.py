"""The script that starts each process of the private Ray. Ray's own imports all of Ray, only to set some variables."""

import json
import os
import sys
from importlib.util import find_spec

_CONTEXT, _LANGUAGE = "--serialized-runtime-env-context=", "--language=PYTHON"


def launch(words: list[str]) -> tuple[list[str], dict[str, str]]:
    """The command and its new variables. Whatever needs more than plain variables is left to Ray's script."""
    context = json.loads(next((word.removeprefix(_CONTEXT) for word in words if word.startswith(_CONTEXT)), "{}"))
    variables, python = context.pop("env_vars", {}), context.pop("py_executable", sys.executable)
    if _LANGUAGE in words and python == sys.executable and not any(context.values()) and "$" not in str(variables):
        return [python, *(word for word in words if not word.startswith((_CONTEXT, _LANGUAGE)))], variables
    ray = find_spec("ray")
    assert ray and ray.origin
    return [sys.executable, os.path.join(os.path.dirname(ray.origin), "_private/workers/setup_worker.py"), *words], {}


if __name__ == "__main__":
    command, variables = launch(sys.argv[1:])
    os.execve(command[0], command, os.environ | variables)
