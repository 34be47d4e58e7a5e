"""Turns what Ray says when it cannot connect into one error with the cause and the mend. No error shows a token."""

import contextlib
import os

from tritune.common.errors import InputError, RunError
from tritune.common.secrets import Secrets

_LONGEST_REASON = 1000
_USUAL_FILE = "~/.ray/auth_token"
_GIVE_TOKEN = (
    "Print the cluster's token with `ray get-auth-token` on its head node, and put it into RAY_AUTH_TOKEN, into a file "
    f"that RAY_AUTH_TOKEN_PATH names, or into {_USUAL_FILE}."
)


def about_token(address: str, text: str, sends_token: bool) -> InputError | None:
    """Returns an error if an exception or a log line of Ray's is about authentication.

    Ray has one exception for all these causes, so only its words tell them apart.
    """
    cluster = f"The Ray cluster at {address}"
    if "Invalid RAY_AUTH_MODE" in text:
        return InputError(
            "Ray does not know the value of RAY_AUTH_MODE. Set it to token or disabled, as the cluster has."
        )
    if "RAY_AUTH_TOKEN_PATH is set but" in text:
        return InputError(f"The file that RAY_AUTH_TOKEN_PATH names is missing, empty or unreadable. {_GIVE_TOKEN}")
    if "InvalidAuthToken" in text:
        if sends_token:
            return InputError(f"{cluster} refused the token in {_token()[0]}. {_GIVE_TOKEN}")
        return InputError(
            f"{cluster} needs token authentication, which is off here. Set RAY_AUTH_MODE=token. {_GIVE_TOKEN}"
        )
    if "RPC error: Token authentication is enabled on this client" in text:
        return InputError(f"{cluster} has token authentication off, and it is on here. Set RAY_AUTH_MODE=disabled.")
    if "Token authentication is enabled" in text and ("has no token" in text or "no authentication token" in text):
        return InputError(
            f"Ray's token authentication is on here, and there is no token for the cluster at {address}. {_GIVE_TOKEN} "
            "If the cluster runs without authentication, set RAY_AUTH_MODE=disabled."
        )
    return None


def ended(address: str, last_line: str, sends_token: bool) -> RunError:
    """Returns the error for a client that died. It aborts in silence on a token that gRPC cannot send."""
    place, token = _token()
    if sends_token and not (token.isascii() and token.isprintable()):
        return InputError(f"The token in {place} has a line break or a character that is not ASCII. {_GIVE_TOKEN}")
    return unusable(address, f"Ray's client ended: {last_line or 'it gave no reason'}")


def unusable(address: str, reason: str) -> RunError:
    secrets = Secrets()
    secrets.add("RAY_AUTH_TOKEN", _token()[1])
    reason = " ".join(secrets.scrub(reason).split()).rstrip(".")
    if len(reason) > _LONGEST_REASON:  # Such a text holds a stack, which has the cause at its end.
        reason = f"{reason[: _LONGEST_REASON // 2]} ... {reason[-_LONGEST_REASON // 2 :]}"
    return RunError(f"No Ray cluster can be used at {address}: {reason}. Check it with `ray status`.")


def _token() -> tuple[str, str]:
    """Returns where Ray takes its token from, and the token."""
    if token := os.environ.get("RAY_AUTH_TOKEN"):
        return "RAY_AUTH_TOKEN", token.strip()
    given, token = os.environ.get("RAY_AUTH_TOKEN_PATH"), ""
    with contextlib.suppress(OSError), open(given or os.path.expanduser(_USUAL_FILE), "rb") as file:
        token = file.read(1 << 16).decode(errors="replace").strip()
    return "the file that RAY_AUTH_TOKEN_PATH names" if given else _USUAL_FILE, token
