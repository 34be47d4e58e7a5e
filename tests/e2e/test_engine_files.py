"""An engine's config file on a fleet, and a server that writes to a file which its command names."""

import sys

from tests.e2e.test_engines import own, sweep
from tests.support import engines

WRAPPER = """import os, shutil, sys
place = sys.argv.index("--config")
shutil.copy(sys.argv[place + 1], {seen!r})
print(sys.argv[place + 1], file=open({seen!r}, "a"))
os.execvp("vllm", ["vllm", *sys.argv[1:place], *sys.argv[place + 2 :]])
"""


def test_agents_are_sent_the_config_file_and_give_the_gpus_that_it_asks_for(user, gpus):
    gpus.add(), gpus.add(), gpus.add()
    user.environment |= engines.environment(user.folder, like="vllm")
    (user.folder / "serve.yaml").write_text("tensor-parallel-size: 2\n")
    (user.folder / "wrapper.py").write_text(WRAPPER.format(seen=str(user.folder / "seen")))
    command = [sys.executable, "wrapper.py", "serve", "--config=serve.yaml"]
    options = {"concurrency": 1, "run_config_search_disable": True, "agent": user.agent().address}
    sweep(user, {"engine": "vllm", "model_path": "a/b", "command": command}, knobs={"like": "vllm"}, **options)
    text, path = (user.folder / "seen").read_text().splitlines()
    assert text == "tensor-parallel-size: 2" and "/.sent/" in path
    assert {one["gpus"] for one in engines.journal(user.folder, "start")} == {"0,1"}
    assert f"--config {user.folder}/serve.yaml" in user.best()["command"]


def test_a_sweep_resumes_though_its_server_writes_a_file_that_the_command_names(user):
    for measured in (1, 0):
        sweep(user, own("--note", "./journal"), concurrency=1)
        assert user.counts()[0] == measured
