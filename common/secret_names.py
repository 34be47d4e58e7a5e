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
_AT_THE_END = re.compile(r"(token|\bkey|\bauth|\bpass|\bpat|\bjwt|\bpwd?)( ?\d+)?$")
_ANYWHERE = re.compile(r"token\b|key\b|\b(auth|pass|sig|signature)\b")
_ABOUT_A_SECRET = re.compile(r"\b(file|path|dir|url|name|type|env|variable|header|length|ttl|timeout)$")
_OF_A_SETTING = re.compile(
    r"\b(no|use|enable|disable|skip|require|max|min|num|per)\b"  # A switch or a count.
    r"|\b(first|last|next|bos|eos|eot|pad|unk|sep|cls|mask|start|stop|end|special|image|audio|video|think|prompt|text"
    r"|input|output)\b.*(token|key)"  # A part of a text, or the field that holds it.
    r"|\b(cache|sort|routing|partition|model|compile) key"  # What something is looked up by.
)
_NO_SECRET = re.compile(
    r"|(?i:true|false|on|off|yes|no|none|null|auto)|-?\d{1,3}(\.\d+)?"
    r"|\$\{?[A-Z_][A-Z0-9_]*(\W.*)?|\$\(.*|\{secret:\w+\}"  # It only says where the secret is.
    r"|[.~]*/[a-z0-9_./-]*|\S*\.(pem|key|crt|json|txt)"  # A file.
)
_LOGIN = re.compile(r"(?!([^:]+):\1$)[\w.@\\-]+:(?!\d{1,5}$|nogroup$|\$|//).+")  # Not Docker's USER:GROUP.
_TAKES_SEVERAL = re.compile(r"(api.?key|s)$", re.IGNORECASE)
_NO_FURTHER_SECRET = re.compile(r".*[/{=].*[^=]|.*\.[a-z]{2,11}|python[\d.]*|vllm|sglang|llama-server|serve")
_LONG_RUN = re.compile(r"[A-Za-z0-9]{10,}")
MENTION = re.compile(r"token|key|secret|pass|credential|auth|cookie|hft|pat\b|jwt|pw|sig|user|login|-u\b", re.I)


def is_secret(name: str, value: str) -> bool:
    """Returns whether a flag, variable, header or key of that name holds a secret.

    `--access-token` and `DB_PASSWORD` do. `--max-num-batched-tokens`, `--tokenizer` and `--eos-token` do not.
    """
    words = " ".join(re.findall(r"[a-z0-9]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower()))
    if _NO_SECRET.fullmatch(value) or _ABOUT_A_SECRET.search(words) or name == "PWD":
        return False
    if re.search(r"(\buser|\blogin|^u)$", words):
        return bool(_LOGIN.fullmatch(value))
    if not _OF_A_SETTING.search(words):
        is_count = re.fullmatch(r"\d{1,7}", value)
        if _ALWAYS.search(words) or (_AT_THE_END.search(words) and not is_count):
            return True
    elif re.search(r"(secret|password|(api|access|auth|hf) (key|token)|api keys)$", words):  # As in --use-auth-token.
        return True
    return bool(_ANYWHERE.search(words) and _looks_random(value))


def is_further_secret(flag: str, word: str) -> bool:
    """Returns whether the word after a flag's secret is another, as in `--api-key A B`, and no file or program."""
    if word.startswith("-") or not is_secret(flag, word):
        return False
    if _NO_FURTHER_SECRET.fullmatch(word):  # Base64 has slashes too, but no dashes or dots.
        return bool(re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9+/]{19,}=*", word)) and _looks_random(word.replace("/", "+"))
    return bool(_TAKES_SEVERAL.search(flag)) or _looks_random(word)


def _looks_random(value: str) -> bool:
    runs = _LONG_RUN.findall(value) if re.fullmatch(r"[\w+=.~%-]+", value) else []
    return any(re.search(r"\d|[a-z][A-Z]", run) for run in runs)
