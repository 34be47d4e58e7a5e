"""No secret and no prompt is in anything that a sweep leaves, and its start script still works."""

import re
import subprocess
import sys

from tests.support import engines
from tests.support.user import ONE_POINT, pdf_pages

# The sleeping engine, but one that wants its secrets and tells everyone about them and about its prompts.
TALKER = f"""
import os, sys
sys.path.insert(0, {str(engines.SOURCE.parent)!r})
import sleeping_engine as base

given = [sys.argv.pop(1) for _ in range(4)]
known = " ".join([*given[1:], *(os.environ.get(name, "") for name in ("X_TOKEN", "MY_SECRET", "HF_TOKEN"))])
if "--tell" in sys.argv:
    sys.exit(print(known))
if "broken" in sys.argv:
    sys.exit("error: the hub refused " + known.replace("--db-password=", ""))
chat = base.Engine.chat

async def quoting(self, request):
    prompt = (await request.json())["messages"][0]["content"]
    if "Zebedee" in prompt and self.given.note == "picky":
        return base.refuse(400, f"moderation rejects {{prompt!r}} for {{os.environ['HF_TOKEN']}}")
    return await chat(self, request)

base.Engine.chat = quoting
base.main()
"""


def test_none_is_kept_the_script_takes_them_from_the_shell_and_new_ones_cost_nothing(user):
    (user.folder / "talker.py").write_text(TALKER)
    (user.folder / "prompts.txt").write_text("Zebedee has quinsy\nWhy is Zebedee ill\n")
    agent = user.agent(environment={"HF_TOKEN": "hush-of-the-agent"})

    def sweep(hush):
        secrets = ["--access-token", f"{hush}1", f"--db-password={hush}2", f"https://me:{hush}3@store/m"]
        section = {
            "engine": "command",
            "command": ["env", f"X_TOKEN={hush}4", sys.executable, "talker.py", *secrets, "--port", "{port}"],
            "triton_server_environment": {"MY_SECRET": f"{hush}5"},
            "tune": {"flag:note": ["broken", "picky"]},
        }
        options = {"concurrency": 1, "output_length": 4, "prompts_file": "prompts.txt", "skip_output_check": True}
        options |= {"skip_summary_reports": None, "skip_detailed_reports": None, "run_config_search_mode": "brute"}
        options |= {"model_repository": None, "slow_host_tolerance": 0, "triton_output_path": "results/server.log"}
        return user.profile(**ONE_POINT | options, profile_models={"m": section}, agent=agent.address)

    output = sweep("hush")
    assert "hush" not in output and "Zebedee" in output
    failed = str(user.summary()["models"]["m"]["failed"])
    assert "the hub refused" in failed and "moderation rejects" in failed
    folders = ("checkpoints", "results", "reports", "best_model_command")
    for path in (path for name in folders for path in (user.folder / name).rglob("*") if path.is_file()):
        kept = " ".join(pdf_pages(path)).encode() if path.suffix == ".pdf" else path.read_bytes()
        assert not re.search(b"hush|Zebedee|quinsy", kept), path

    script = [user.folder / "best_model_command/m.sh", "--tell"]
    variables = {"ACCESS_TOKEN": "a b", "DB_PASSWORD": "$b", "URL_PASSWORD": "c", "X_TOKEN": "d", "MY_SECRET": "e"}
    told = subprocess.check_output(script, env=user.environment | variables, text=True)
    assert told.startswith("a b --db-password=$b https://me:c@store/m d e")
    del variables["DB_PASSWORD"]
    refused = subprocess.run(script, env=user.environment | variables, text=True, capture_output=True)
    assert refused.returncode == 2 and "Set DB_PASSWORD" in refused.stderr and not refused.stdout

    sweep("other")
    assert user.counts()[:2] == (0, 1)


def test_a_secret_cannot_be_tuned(user, tritune):
    for tune in ("env:X_TOKEN: [hush, other]", "flag:cache: ['redis://me:hush@cache']"):
        section = f"{{engine: vllm, model_path: a/b, tune: {{{tune}}}}}"
        (user.folder / "config.yaml").write_text(f"profile_models: {{m: {section}}}")
        output = tritune("profile", "-f", "config.yaml", "--dry-run", status=2)
        assert "a secret cannot be one" in output and "hush" not in output
