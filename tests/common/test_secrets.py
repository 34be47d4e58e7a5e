"""What is a secret, and how it is taken out of commands and of what programs print."""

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
    ],
)
def test_settings_stay_as_they_are(command):
    server = Server(command=tuple(command.split()))
    assert Secrets().hide_server(server, {"DB_PASSWORD": "model"}) == server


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
        "error: https://me:hush@host/ was refused",
    ],
)
def test_what_a_program_prints_loses_its_secrets_and_keeps_the_rest(printed):
    secrets = Secrets.around(Server(key_variable="MINE"), {"HF_TOKEN": 'hush/"hush" 123', "MINE": "hush-key"})
    kept = secrets.scrub(printed)
    assert "hu" not in kept and kept.startswith("error: ") and "refused" in kept
    innocent = "argument --access-token: expected one argument. Unexpected token: x, max_tokens=12, key: IN"
    assert secrets.scrub(innocent) == innocent
