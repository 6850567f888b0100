"""Running a task's function in the process made for it."""

import os
import pkgutil
import sys
import traceback
from typing import Any, NoReturn, get_type_hints

from pydantic_core import to_json

from trainbench.core.errors import BadInput
from trainbench.launch.protocol import Task
from trainbench.launch.pulse import Pulse


def call(task: Task) -> NoReturn:
    code = 1
    try:
        Pulse().finish(to_json(_result_of(task)))
        code = 0
    except BadInput as error:
        Pulse().finish(to_json(str(error)))
        code = error.exit_code
    except BaseException:
        traceback.print_exc()
    finally:
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(code)  # interpreter shutdown with a live process group can abort


def _result_of(task: Task) -> Any:
    function = pkgutil.resolve_name(str(task.function))
    if task.argument is None:
        return function()
    model = next(iter(get_type_hints(function).values()))
    return function(model.model_validate(task.argument))


if __name__ == "__main__":
    call(Task.model_validate_json(sys.stdin.read()))
