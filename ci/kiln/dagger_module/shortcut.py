"""Answers the functions that only gather arguments, before Python has loaded Dagger's SDK.

Dagger starts the module for each function of a call, and the SDK takes a second to load. So such a
function only adds its name and arguments to the object's state. The first function that does real
work runs them all, through `kiln.dagger_module.startup`.

ci/hatch_build.py installs this file under a name of its own, so it imports nothing of kiln's.
"""

import base64
import gc
import json
import os
from http.client import HTTPConnection, HTTPException
from typing import Any

# The key of the state that lists the functions to run, each as its object, name and arguments.
DEFERRED = "deferred"
# By object, the functions that only gather arguments. A constructor has no name.
GATHERING = {
    "Kiln": {"", "build", "build_cpu", "build_cuda", "build_rocm"},
    "Build": {
        *("base", "keep_going", "release", "target", "without_check"),
        *("with_origin", "with_push", "with_python", "with_sbom", "with_signature"),
        *("with_toolchain", "with_version"),
    },
}
# With this variable, beartype does not wrap each of the SDK's thousand methods.
NO_TYPE_CHECKS = "PYTHONOPTIMIZE"

_CALL = "{currentFunctionCall {parentName name parent inputArgs {name value}}}"
_RETURN = "query($value: JSON!) {currentFunctionCall {returnValue(value: $value)}}"


def begin() -> None:
    """Ends the process if it can answer the call. Otherwise the SDK goes on, and reports errors."""
    gc.disable()
    os.environ[NO_TYPE_CHECKS] = "1"
    try:
        if (state := deferred(_ask(_CALL)["currentFunctionCall"])) is not None:
            _ask(_RETURN, value=json.dumps(state))
            os._exit(0)
    except (OSError, HTTPException, LookupError, TypeError, ValueError):
        return


def deferred(call: dict[str, Any]) -> dict[str, Any] | None:
    """The state that stands for a function's result, or None if the function has to run."""
    kind, name = call["parentName"], call["name"]
    parent = json.loads(call["parent"] or "{}") or {}
    if name not in GATHERING.get(kind, ()) or parent.keys() - {DEFERRED}:
        return None
    arguments = {each["name"]: json.loads(each["value"]) for each in call["inputArgs"]}
    return {DEFERRED: [*parent.get(DEFERRED, ()), [kind, name, arguments]]}


def _ask(query: str, **variables: str) -> Any:
    token = base64.b64encode(f"{os.environ['DAGGER_SESSION_TOKEN']}:".encode()).decode()
    headers = {"Authorization": f"Basic {token}", "Content-Type": "application/json"}
    headers |= {"traceparent": os.environ["TRACEPARENT"]} if "TRACEPARENT" in os.environ else {}
    connection = HTTPConnection("127.0.0.1", int(os.environ["DAGGER_SESSION_PORT"]))
    body = json.dumps({"query": query, "variables": variables})
    connection.request("POST", "/query", body, headers)
    answer = json.load(connection.getresponse())
    if answer.get("errors"):
        raise ValueError(answer["errors"])
    return answer["data"]
