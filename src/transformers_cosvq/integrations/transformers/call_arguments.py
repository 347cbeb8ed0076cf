"""The arguments of the running `from_pretrained` call that transformers does not pass to a quantizer."""

import inspect
import traceback
from typing import Any, NamedTuple


class CallArguments(NamedTuple):
    access: dict[str, Any]  # `token` and `local_files_only`, as `locate_model` takes them
    adapter: str | None  # transformers attaches it after the quantizer has finished


def read_call_arguments() -> CallArguments:
    """Read them from the local variables of that call. Outside one, return the defaults."""
    # By name, because other libraries wrap the method.
    stack = traceback.walk_stack(inspect.currentframe())
    frames = (frame for frame, _ in stack if frame.f_code.co_qualname == "PreTrainedModel.from_pretrained")
    variables = next((frame.f_locals for frame in frames), {})
    access: dict[str, Any] = {
        name: variables[name] for name in ("token", "local_files_only") if name in variables
    }
    return CallArguments(access, variables.get("_adapter_model_path"))
