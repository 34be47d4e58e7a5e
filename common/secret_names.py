"""Tells from a name and its value whether that value is a secret.

Both mistakes cost. A secret that is missed is stored. A setting that is taken for a secret is left out of the keys of
measurements, so that changing it measures nothing. Stored keys thus depend on these rules.
"""

import re

# These patterns see a name as lower-case words with a space between them.
_ALWAYS = re.compile(
    r"(secret|password|passwd|passphrase|credential|authorization|cookie)s?\b|^hft$"
    r"|(api|access|auth|bearer|hf|hub|private) ?(key|token)\b|(api|access) ?(keys|tokens)\b"
)
_AT_THE_END = re.compile(r"(token|\bkey|\bauth|\bpass|\bpat|\bjwt|. pwd)( ?\d+)?$")
_ANYWHERE = re.compile(r"token\b|key\b|\b(auth|pass|sig|signature)\b")
_ABOUT_A_SECRET = re.compile(r"\b(file|path|dir|url|name|type|env|variable|header|length|ttl|timeout)$")
_OF_A_SETTING = re.compile(
    r"\b(no|use|enable|disable|skip|require|max|min|num|per|first|last|next|bos|eos|eot|pad|unk|sep|cls|mask|start"
    r"|stop|end|special|image|audio|video|think|cache|sort|routing|partition|prompt|text|input|output|model|compile)\b"
)
_NO_SECRET = re.compile(
    r"|(?i:true|false|on|off|yes|no|none|null|auto)|-?\d{1,3}(\.\d+)?"
    r"|\$\{?[A-Z_][A-Z0-9_]*(\W.*)?|\$\(.*|\{secret:\w+\}"  # It only says where the secret is.
    r"|[.~]*/[a-z0-9_./-]*|\S*\.(pem|key|crt|json|txt)"  # A file.
)
_LONG_RUN = re.compile(r"[A-Za-z0-9]{10,}")
MENTION = re.compile(r"token|key|secret|pass|credential|auth|cookie|hft|pat\b|jwt|pwd|sig", re.IGNORECASE)


def is_secret(name: str, value: str) -> bool:
    """Returns whether a flag, variable, header or key of that name holds a secret.

    `--access-token` and `DB_PASSWORD` do. `--max-num-batched-tokens`, `--tokenizer` and `--eos-token` do not.
    """
    words = " ".join(re.findall(r"[a-z0-9]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower()))
    if _NO_SECRET.fullmatch(value) or _ABOUT_A_SECRET.search(words):
        return False
    if not _OF_A_SETTING.search(words):
        is_count = re.fullmatch(r"\d{1,7}", value)
        if _ALWAYS.search(words) or (_AT_THE_END.search(words) and not is_count):
            return True
    elif re.search(r"(secret|password|(api|access|auth|hf) (key|token))$", words):  # As in CACHE_PASSWORD.
        return True
    return bool(_ANYWHERE.search(words) and _looks_random(value))


def _looks_random(value: str) -> bool:
    runs = _LONG_RUN.findall(value) if re.fullmatch(r"[\w+=.~%-]+", value) else []
    return any(re.search(r"\d|[a-z][A-Z]", run) for run in runs)
