"""What is a secret, and how it is taken out of commands and of what programs print."""

import json

import pytest

from tritune.common.secrets import Secrets
from tritune.common.trial import Docker, Flag, Server

HUSH = "hush-hush"


@pytest.mark.parametrize(
    "words",
    [
        ["--access-token", HUSH],
        [f"--access-token={HUSH}"],
        ["--access_token", HUSH],
        ["--token", HUSH],
        ["-hft", HUSH],
        ["--db.password", f"two {HUSH}"],
        ["--clientSecret", HUSH],
        ["--model-access-token", HUSH],
        ["--license-key", HUSH],
        ["env", f"X_TOKEN={HUSH}"],
        ["env", f"PGPASSWORD=a,{HUSH}"],
        ["env", f"AWS_SECRET_ACCESS_KEY=/A+{HUSH}"],
        ["env", f"HTTPS_PROXY=http://me:{HUSH}@proxy:3128"],
        ["--cache", f"redis://:a@{HUSH}@cache/0"],
        [f"--weights=https://store/m.gguf?part=1&token={HUSH}"],
        ["--extra", f'{{"retries": 2, "hf_token": "a {HUSH}"}}'],
        ["--header", f"Authorization: Bearer {HUSH}"],
        ["--header", f"X-Api-Key:{HUSH}"],
        ["sh", "-c", f"X_TOKEN={HUSH} exec server --slots 2"],
        ["sh", "-c", f"exec server --access-token '{HUSH}' --slots 2"],
        ["--extra", f'{{"api_keys": ["a{HUSH}", "b{HUSH}"]}}'],
        ["--extra", f'{{"api_keys": {{"alice": "{HUSH}"}}, "password": "a\\"{HUSH}"}}'],
        ["sh", "-c", f"""server --extra '{{"api_keys": ["a{HUSH}", "b{HUSH}"]}}' --slots 2"""],
        ["--admin-api-key", f"a{HUSH}", f"b{HUSH}", f"c{HUSH}", "--slots 2"],
        ["sh", "-c", f"server --api-key a{HUSH} 'b{HUSH}' c{HUSH} --slots 2"],
        ["--db", f"postgres://u:{HUSH}/{HUSH}+x@host/db"],
        ["--user", f"admin:{HUSH}"],
        ["sh", "-c", f"fetch -u admin:{HUSH} && server --slots 2"],
        ["--model-token", HUSH],
        ["--model-license-key", HUSH],
        ["--pw", HUSH],
        ["--pwd", HUSH],
        ["env", f"CACHE_TOKEN={HUSH}"],
        ["--token", f"{HUSH}-2024", "--note", f"{HUSH}-2024"],
    ],
)
def test_a_secret_in_a_command_gets_a_mark_that_does_not_depend_on_it(words):
    def hidden(command):
        return Secrets().hide_server(Server(command=tuple(command)), {}).command

    marked = hidden(words)
    assert "hush" not in " ".join(marked) and "{secret:" in " ".join(marked)
    assert hidden(word.replace(HUSH, "other-one") for word in words) == marked == hidden(marked)
    assert words[-1].endswith("--slots 2") == marked[-1].endswith("--slots 2")


@pytest.mark.parametrize(
    "command",
    [
        "--max-num-batched-tokens 8192 --tokenizer meta-llama/Llama-3.1-8B --tokenizer-mode slow --max-tokens=4096",
        "--eos-token <|im_end|> --pad-token pad --token-budget 100000 --prefill-token 4096 --stop-token-ids 1,2",
        "--ssl-keyfile /etc/a.pem --ssl-key certs/a.key --api-key-file keys --cache-type-k q8_0 --cache-key v2",
        "--no-auth some/model --auth none --model-key Llama-3.1-8B-Instruct --port {port} --token $MY_TOKEN",
        "env TOKENIZERS_PARALLELISM=false HF_HUB_DISABLE_IMPLICIT_TOKEN=1 PWD=work BYPASS=all MONKEY=see MAX_TOKENS=64",
        "docker run image:1.0@sha256:0123abc --url http://host:8000/v1?a=b --repo ssh://git@host/a --passes 3",
        "docker run --user 1000:1000 -u app:app --user me --url http://host:8000/a@b --url http://[::1]:80/a@b",
        '--extra {"auth":false,"api_keys":[],"eos_token":["a","b"],"max_tokens":4096} --model-token-limit 4096',
    ],
)
def test_settings_stay_as_they_are(command):
    server = Server(command=tuple(command.split()))
    assert Secrets().hide_server(server, {"DB_PASSWORD": "model"}) == server


@pytest.mark.parametrize("word", ["org/Model-8B", "m.gguf", "{model_path}", "python3", "A=1"])
def test_a_model_or_a_program_after_a_key_is_no_further_key(word):
    assert Secrets().hide_words(["--api-key", HUSH, word, "x"]) == ("--api-key", "{secret:API_KEY}", word, "x")


def test_json_is_whole_again_once_its_secrets_are_put_back():
    given = {"api_keys": ["a", "b"], "password": 12345678, "auth": False, "slots": 2}
    hidden = Secrets().hide("extra", json.dumps(given))
    assert Secrets().hide("extra", hidden) == hidden
    for name, value in {"API_KEYS": "a", "API_KEYS_2": "b", "PASSWORD": "12345678"}.items():
        assert f"{{secret:{name}}}" in hidden
        hidden = hidden.replace(f"{{secret:{name}}}", value)
    assert json.loads(hidden) == given


def test_a_login_is_not_read_from_a_variable_that_every_shell_sets_and_its_password_is_known_alone():
    secrets = Secrets()
    assert secrets.hide("--user", f"admin:{HUSH}") == secrets.scrub(HUSH) == "{secret:USER_SECRET}"


def test_every_part_of_a_server_is_covered():
    server = Server(
        flags=(Flag("cache-config", f"redis,password={HUSH}"),),
        client_flags=(Flag("http-header", f"Authorization:Basic {HUSH}"),),
        environment={"HF_TOKEN": HUSH, "TOKEN_FOR_HUB": "hush0123456789", "PROXY": f"http://me:{HUSH}@proxy"},
        endpoint=f"me:{HUSH}@triton:8000",
        model_path=f"https://me:{HUSH}@store/model",
        docker=Docker(arguments_json=f'{{"environment": ["A_TOKEN={HUSH}"], "x": {{"B_TOKEN": "{HUSH}"}}}}'),
        command=("--note", "hush-from-the-shell"),
    )
    assert "hush" not in repr(Secrets().hide_server(server, {"MY_TOKEN": "hush-from-the-shell"}))


@pytest.mark.parametrize(
    "printed",
    [
        'error: hush/"hush" 123 was refused',
        'error: {"sent": "hush/\\"hush\\" 123"} was refused',
        "error: GET /?q=hush%2F%22hush%22%20123 was refused",
        'error: refused hush/"hu',
        "error: hush-key was refused",
        "error: hf_" + "hush" * 8 + " was refused",
        "error: Namespace(slots=2, hf_token='hush') was refused",
        "error: {'api_key': ['hush1', 'hush2']} was refused",
        "error: https://me:hush@host/ was refused",
    ],
)
def test_what_a_program_prints_loses_its_secrets_and_keeps_the_rest(printed):
    secrets = Secrets.around(Server(key_variable="MINE"), {"HF_TOKEN": 'hush/"hush" 123', "MINE": "hush-key"})
    kept = secrets.scrub(printed)
    assert "hu" not in kept and kept.startswith("error: ") and "refused" in kept
    innocent = "argument --access-token: expected one argument. Unexpected token: x, max_tokens=12, key: IN"
    assert secrets.scrub(innocent) == innocent
