"""Parses the JSON of a user's file, with errors that say how to mend it."""

import json
from pathlib import Path
from typing import Any

from tritune.common import json_tokens
from tritune.common.errors import InputError


def parse_json(text: str, path: Path, lines_before: int = 0) -> Any:
    try:
        return json_tokens.parse(text)
    except json.JSONDecodeError as error:
        mend = "JSON has double quotes, no comments, and no comma before a closing bracket."
        if not text.strip():
            mend = "The file is empty."
        elif text.lstrip().startswith("```"):
            mend = "Remove the ``` lines around it."
        elif error.msg == "Extra data":
            mend = 'It must hold one document. Rows of input-data stand in one list: {"data": [{...}, {...}]}.'
        raise InputError(f"{path}, line {error.lineno + lines_before}: broken JSON: {error.msg}. {mend}") from None
    except json_tokens.TooDeep as error:
        raise InputError(f"{path}: {error}. Mend that JSON.") from None
    except ValueError:
        raise InputError(f"{path}: this JSON has too long a number. Mend it.") from None
