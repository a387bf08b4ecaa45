"""`slime-router run`, with shell commands as the agent and the grader."""

import asyncio
import json
import os
import re
import signal
import subprocess
import sys

import psutil
import pytest

from slime_router.core.children import python_command
from tests.harness import ROOT
from tests.harness.serving import until

pytestmark = pytest.mark.slow

ASK = """curl -sf --noproxy '*' "$ANTHROPIC_BASE_URL/generate" -H "x-api-key: $OPENAI_API_KEY" -d '{"text": "Q"}'"""
# One stays in the process group without the environment, and the other keeps that and leaves the group.
LINGER = 'env -i sleep 600 & echo $! >> "$RUN_DIR/pids"; setsid sleep 600 & echo $! >> "$RUN_DIR/pids"'


class Run:
    def __init__(self, router, folder):
        self._router, self.folder = router, folder

    def tasks(self, *prompts):
        lines = (json.dumps({"prompt": prompt, "answer": "hidden-42"}) + "\n" for prompt in prompts)
        (self.folder / "tasks.jsonl").write_text("".join(lines))

    async def start(self, agent, grader, *flags):
        command = python_command("slime_router", "run", "tasks.jsonl", "--url", self._router.url, *flags)
        environment = os.environ | {"SLIME_ROUTER_ADMIN_KEY": "top-secret", "COPY": "top-secret"}
        options = {"cwd": self.folder, "env": environment, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        # Tests that run in a shell's background have it ignored, which a child would inherit.
        options["preexec_fn"] = lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)
        return await asyncio.create_subprocess_exec(*command, "--agent", agent, "--grader", grader, **options)

    async def __call__(self, *arguments):
        process = await self.start(*arguments)
        printed, _ = await process.communicate()
        return process.returncode, printed.decode()

    @property
    def pids(self):
        return (
            [int(pid) for pid in (self.folder / "pids").read_text().split()] if (self.folder / "pids").exists() else []
        )

    def has_left_nothing(self):
        return not [
            one for one in psutil.process_iter(["status"]) if one.pid in self.pids and one.info["status"] != "zombie"
        ]


@pytest.fixture
def run(router, tmp_path):
    return Run(router, tmp_path)


async def test_what_each_command_is_given(run, router):
    prompts = ["$(touch injected) `touch injected` 'é\"\n", [{"role": "user", "content": "Hi"}], "x" * 200_000]
    run.tasks(*prompts)
    (run.folder / "agent.sh").write_text(
        f'ls -A; {ASK} > reply; cat; env | grep -c "hidden-42\\|top-secret\\|RUN_DIR" > leaks\n'
        'printf %s "$TASK_PROMPT" > prompt; exit 3'
    )
    (run.folder / "grade.sh").write_text(
        'cp -r . "$(mktemp -u "$RUN_DIR/seen-XXXXXX")"; cd "$(ls -dt "$RUN_DIR"/seen-* | head -1)"\n'
        'cp "$TASK_FILE" task; cp "$AGENT_OUTPUT" output; echo thinking; echo "{\\"reward\\": $AGENT_STATUS}"; echo'
    )
    status, printed = await run("sh agent.sh", "sh grade.sh", "--group-size", 1, "--concurrency", 1)
    assert (status, f"{router.url}/ui" in printed, "\x1b" in printed) == (0, True, False), printed
    assert [row["reward"] for row in await router.rows()] == [3] * 3
    seen = [{file.name: file.read_text() for file in folder.iterdir()} for folder in run.folder.glob("seen-*")]
    for files in seen:
        prompt = json.loads(files["task"])["prompt"]
        text = prompt if isinstance(prompt, str) else json.dumps(prompt)
        assert (files["output"], files["prompt"], files["leaks"]) == (text, text if len(text) < 1000 else "", "0\n")
    assert (len(seen), list(run.folder.rglob("injected"))) == (3, [])


async def test_a_timeout_is_graded_and_leaves_no_process(run, router):
    run.tasks("Q")
    grader = '[ "$AGENT_STATUS" = timeout ] && echo -1'
    status, printed = await run(f"trap '' TERM; {ASK}; {LINGER}; wait", grader, "--group-size", 2, "--timeout", 2)
    assert (status, len(run.pids), run.has_left_nothing()) == (0, 4, True), printed
    assert [(row["reward"], row["outcome"]) for row in await router.rows()] == [(-1, "timeout")] * 2


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
async def test_a_stop_leaves_no_process_and_the_same_command_goes_on(run, router, number):
    run.tasks("quick", "slow", "quick")
    agent = f'{ASK}; if [ "$TASK_PROMPT" = slow ] && [ ! -e "$RUN_DIR/pids" ]; then {LINGER}; wait; fi'
    command = agent, "echo 1", "--group-size", 2, "--concurrency", 1
    process = await run.start(*command)
    await until(lambda: len(run.pids) == 2, 60)
    process.send_signal(number)
    await process.communicate()
    await until(run.has_left_nothing, 20)
    status, printed = await run(*command)
    assert (status, "going on after 1 of 3" in printed) == (0, True), printed
    groups = (await router.groups())["groups"]
    assert [[row["metadata"]["task"] for row in group["trajectories"]] for group in groups] == [[1, 1], [2, 2], [3, 3]]


@pytest.mark.parametrize(
    ("agent", "grader", "cause"),
    [("no-such-agent", "echo 0", "exited with 127: .*no-such-agent"), (ASK, "echo passed", "'passed' is no reward")],
)
async def test_a_run_that_cannot_work_says_why_and_keeps_the_output(run, agent, grader, cause):
    run.tasks("Q")
    status, printed = await run(agent, grader, "--group-size", 2, "--folder", "run")
    assert status == 1 and re.search(f"error: nearly all episodes fail.*{cause}", printed), printed
    kept = {file.name for file in run.folder.glob("run/failed/*/*/*")}
    assert kept >= {"failure.txt", "agent.out", "agent.err", *(["grader.out", "task.json"] if agent == ASK else [])}


CHAT = (
    """curl -sf --noproxy '*' "$OPENAI_BASE_URL/chat/completions" -H "x-api-key: $OPENAI_API_KEY" """
    """-d '{"messages": [{"role": "user", "content": "Hi"}]}'"""
)


async def test_an_episodes_life(run, router):
    """The first sandbox does not start, and the judge is away for the first grading."""
    (run.folder / "tasks.jsonl").write_text('{"id": "t7", "ask": {"text": "Q"}, "env": {"image": "py"}, "answer": 42}')
    log = '>> "$RUN_DIR/log"'
    setup = f'echo setup $TASK_ID $(grep -c 42 "$TASK_FILE") {log}; echo made > file'
    agent = (
        f"echo agent $TASK_ENV_IMAGE $TASK_PROMPT $(cat file ../task.json) {log}; {CHAT}; "
        'mkdir "$RUN_DIR/once" && exit 125; sleep 600 & echo $! > service; echo $! >> "$RUN_DIR/pids"'
    )
    grader = (
        f'kill -0 $(cat service) && echo grader {log}; mkdir "$RUN_DIR/twice" && exit 75; '
        """printf '{"reward": 1, "metadata": {"seen": %s}}' "$(cat "$TRANSCRIPT_FILE")" """
    )
    flags = "--setup", setup, "--teardown", f"echo teardown {log}", "--show", "env.image", "--prompt-field", "ask.text"
    status, printed = await run(agent, grader, *flags, "--group-size", 1)
    once = ["setup t7 1", "agent py Q made"]
    assert (run.folder / "log").read_text().splitlines() == [*once, "teardown", *once, "grader", "grader", "teardown"]
    [row] = (await router.groups())["groups"][0]["trajectories"]
    assert (status, len(row["turns"]), row["metadata"]["task_id"], run.has_left_nothing()) == (0, 1, "t7", True), (
        printed
    )
    assert [message["content"] for message in row["metadata"]["seen"]["messages"]] == ["Hi", " ok"]


async def test_a_stopped_run_tears_its_episodes_down(run):
    run.tasks("Q")
    process = await run.start(
        f"{LINGER}; wait", "echo 1", "--teardown", 'touch "$RUN_DIR/$EPISODE_ID"', "--group-size", 1
    )
    await until(lambda: len(run.pids) == 2, 60)
    process.terminate()
    await process.communicate()
    assert len(list(run.folder.glob("*-1-1-1-*"))) == 1


async def test_a_group_grader_ranks_the_transcripts(run, router):
    run.tasks("Q")
    (run.folder / "rank.py").write_text(
        "import json, os\nepisodes = json.load(open(os.environ['TRANSCRIPT_FILE']))\n"
        "print([one['reward'] + place * len(one['messages']) for place, one in enumerate(episodes)])"
    )
    status, printed = await run(CHAT, "echo 1", "--group-grader", f"{sys.executable} rank.py", "--group-size", 3)
    assert (status, sorted(row["reward"] for row in await router.rows())) == (0, [1, 3, 5]), printed


async def test_an_edited_grader_begins_the_run_again_and_says_why(run):
    run.tasks("Q")
    for reward in (0, 1):
        (run.folder / "grade.sh").write_text(f"echo {reward}")
        _, printed = await run(ASK, "sh grade.sh", "--group-size", 1)
        assert (f"mean reward {reward}.000" in printed, "grade.sh has changed" in printed) == (True, reward), printed


async def test_only_the_end_of_a_failed_agents_output_is_kept(run):
    run.tasks("Q")
    await run("head -c 5000000 /dev/zero; echo last", "echo 1", "--group-size", 1, "--folder", "run")
    [kept] = run.folder.glob("run/failed/*/*/agent.out")
    assert (kept.stat().st_size < 300_000, kept.read_bytes().endswith(b"last\n")) == (True, True)


@pytest.mark.parametrize("sandbox", ["", f"{ROOT}/examples/sandbox.sh"], ids=["bare", "bubblewrap"])
async def test_in_the_sandbox_an_agent_reads_neither_the_answers_nor_the_store(rig, worker, tmp_path, sandbox):
    run = Run(await rig.router(worker, admin_key="top-secret", data_dir=str(tmp_path / "store")), tmp_path)
    run.tasks("Q")
    looks = {
        "tasks": f"grep -q hidden-42 {tmp_path}/tasks.jsonl",
        "journal": f"grep -rq hidden-42 {tmp_path}/run",
        "store": f"test -r {tmp_path}/store/rollouts.db",
        "process": f"test -e /proc/{os.getpid()}/cmdline",
        "routes": """curl -sf --noproxy '*' "$ANTHROPIC_BASE_URL/trajectories" -H "x-api-key: $OPENAI_API_KEY" >&2""",
    }
    script = "".join(f"{look} && echo {name} >> found\n" for name, look in looks.items())
    (tmp_path / "agent.sh").write_text(f"touch found\n{script}{ASK}")
    grader = 'cp found "$RUN_DIR/found"; echo 1'
    status, printed = await run(f"{sandbox} sh agent.sh", grader, "--group-size", 1, "--folder", "run")
    found = (tmp_path / "found").read_text().split()
    assert (status, found) == (0, [] if sandbox else ["tasks", "journal", "store", "process"]), printed
