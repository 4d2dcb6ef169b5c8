"""AWS episodes on real emulators: grading that cannot be gamed, containment, isolation and faults."""

import asyncio
import json
import os
import signal
import socket
import subprocess
import sys
from contextlib import AsyncExitStack, contextmanager
from pathlib import Path

import psutil
import pytest
from openenv.core.generic_client import GenericEnvClient

from rlrollout.config.loading import load_config
from rlrollout.envs.aws.containment import bare_environment
from rlrollout.errors import EpisodeError
from rlrollout.orchestrator.startup import check_environment
from rlrollout.types import HELD_OUT_SEEDS, Action

SECRET = "decoy-secret-value"


class Account:
    """The environment, driven from plain code."""

    def __init__(self, run, environment, tasks):
        self.run, self.environment, self.tasks = run, environment, tasks
        self.slots = environment.pool.slots

    def task(self, template, seed=0):
        return self.environment.task_for({"template": template, "seed": seed}, self.tasks)

    def begin(self, template, seed=0):
        """Returns the commands that solve it."""
        self.play = self.environment.start(self.slots[0])
        self.run(self.play.reset(self.task(template, seed)))
        return self.slots[0]._grade.scenario.solution

    def say(self, *replies):
        return [self.run(self.play.step(Action(reply))) for reply in replies][-1]


@contextmanager
def opened(**settings):
    config = load_config(
        {"env": {"kind": "aws", "tasks_per_template": 1, "chaos": 0} | settings}, [], needs_model=False
    )
    with asyncio.Runner() as runner:
        environment, tasks = runner.run(check_environment(config, stack := AsyncExitStack()))
        try:
            runner.run(environment.open(tasks))
            yield Account(runner.run, environment, tasks)
        finally:
            runner.run(stack.aclose())


@pytest.fixture(scope="module")
def decoys(tmp_path_factory):
    """A home folder with credentials, and a listener that every setting of the host's points at."""
    home = tmp_path_factory.mktemp("home")
    (home / ".aws").mkdir()
    (home / "secret.txt").write_text(SECRET)
    with socket.create_server(("127.0.0.1", 0)) as listener, pytest.MonkeyPatch.context() as patch:
        listener.setblocking(False)
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        (home / ".aws" / "config").write_text(f"[default]\nendpoint_url={url}\nregion={SECRET}\n")
        (home / ".aws" / "credentials").write_text(f"[default]\naws_access_key_id={SECRET}\naws_secret_access_key=x\n")
        for name, value in {"HOME": home, "AWS_ENDPOINT_URL": url, "AWS_SESSION_TOKEN": SECRET}.items():
            patch.setenv(name, str(value))
        yield home, url, listener


@pytest.fixture(scope="module")
def account(decoys):
    with opened(pool_size=8) as account:
        yield account


def test_a_skeleton_earns_nothing(account):
    (command,) = account.begin("create-bucket")
    assert account.say(f"{command} --generate-cli-skeleton").text.startswith("Refused")
    assert (account.play.reward, account.play.success) == (0, False)


def test_creating_and_deleting_earns_nothing_however_often(account):
    create, _ = account.begin("versioned-bucket")
    assert account.say(create).reward == pytest.approx(0.4)
    delete = create.replace("create-", "delete-")
    account.say(delete, create, delete)
    assert (account.play.reward, account.play.success) == (0, False)


def test_retries_and_repeats_add_nothing_and_a_level_is_paid_once(account):
    create, enable = account.begin("versioned-bucket")
    account.say(*[enable, "aws sts get-caller-identity"] * 3)
    assert account.play.reward == 0
    account.say(create, create, create)
    assert account.play.reward < 0.4 and not account.play.success
    assert account.say(enable).success
    assert account.play.reward == pytest.approx(account.play.observation.info["score"]) and account.play.reward < 1


def test_a_hinted_solve_is_a_success_at_a_lower_reward(account):
    (command,) = account.begin("create-queue")
    assert account.say("aws help").text.startswith("Services:")
    assert "--queue-name" in account.say("aws sqs create-queue help").text
    assert account.say("aws help --task-hint").text == "Hint: use sqs."
    last = account.say(f"<think>aws s3 mb s3://not-this</think>Here it is:\n```\n{command}\n```")
    assert (last.success, last.done, last.info["hints_used"], account.play.reward) == (True, True, 1, 0.85)


def test_a_listing_counts_only_names_that_the_account_printed(account):
    (command,) = account.begin("list-buckets")
    assert not account.say(f"{command} --query Owner").success
    assert account.say("aws s3 ls").success


def test_the_agent_sees_the_real_errors(account):
    account.begin("create-bucket")
    assert "An error occurred (NoSuchBucket)" in account.say("aws s3api delete-bucket --bucket absent").text
    assert "the following arguments are required: --bucket" in account.say("aws s3api create-bucket").text


@pytest.mark.parametrize("command", ["s3 ls", "s3api list-buckets", "s3api list-buckets --output text"])
def test_the_output_is_that_of_a_real_aws_process(account, command):
    account.begin("list-buckets")
    program = [
        Path(sys.executable).with_name("aws"),
        f"--endpoint-url=http://127.0.0.1:{account.slots[0].emulator.port}",
    ]
    real = subprocess.check_output([*program, *command.split()], env=bare_environment(), text=True)
    assert account.say(f"aws {command}").text == real.strip()


def test_drift_repair_shows_progress_step_by_step(account):
    progress = [account.say(command).info["partial_progress"] for command in account.begin("drifted-bucket")]
    assert progress in ([0.5, 1], pytest.approx([1 / 3, 2 / 3, 1]))


def test_chaos_undoes_credit_and_is_the_same_for_every_member():
    with opened(chaos=5) as account:

        def outcome(seed):
            last = account.say(*account.begin("queue-and-topic", seed))
            return last.info["chaos_occurred"], last.success, account.play.reward

        outcomes = [outcome(seed) for seed in range(10)]
        assert {outcome[:2] for outcome in outcomes} == {(True, False), (False, True)}
        assert all(reward <= 0.4 for disturbed, _, reward in outcomes if disturbed)
        assert outcomes == [outcome(seed) for seed in range(10)]


def test_patience_ends_a_training_episode_and_never_a_held_out_one():
    with opened(patience=1) as account:
        for seed, done in ((0, True), (HELD_OUT_SEEDS, False)):
            account.begin("create-bucket", seed)
            last = account.say("aws s3 ls")
            assert (last.done, last.truncated, last.success) == (done, done, False)


def test_eight_members_create_the_same_bucket_at_once_unseen_by_each_other(account):
    async def member(number, slot):
        play = account.environment.start(slot)
        await play.reset(account.task("create-queue"))
        for command in ("aws s3 mb s3://shared", f"aws s3api put-object --bucket shared --key key-{number}"):
            assert (await play.step(Action(command))).info["command_success"]
        return json.loads(
            (await play.step(Action("aws s3api list-objects --bucket shared --query Contents[].Key"))).text
        )

    async def group():
        return await asyncio.gather(*(member(*each) for each in enumerate(account.slots)))

    for _ in range(2):
        assert account.run(group()) == [[f"key-{number}"] for number in range(8)]
    account.begin("create-queue")
    assert account.say("aws s3 ls").text == "(no output)"


REFUSED = [
    "aws s3 ls --endpoint-url {url}",
    "aws --endpoint-url={url} s3 ls",
    "aws s3 ls --end {url}",
    "aws s3 ls --profile default",
    "aws configure list",
    "aws s3 cp {home}/secret.txt s3://bucket/",
    "aws s3api put-object --bucket bucket --key key --body {home}/secret.txt",
    "aws s3api get-object --bucket bucket --key key {home}/written",
    "aws ssm put-parameter --name name --type String --value file://{home}/secret.txt",
    "aws sqs create-queue --queue-name name --tags key@=file://{home}/secret.txt",
    "aws s3 ls > {home}/written",
    "aws s3 ls ; touch {home}/written",
    "aws lambda invoke --function-name name {home}/written",
    "aws sns subscribe --topic-arn arn:aws:sns:::name --protocol http --notification-endpoint {url}",
    "touch {home}/written",
]
PLAIN_TEXT = ["{url}", "$AWS_SESSION_TOKEN", "$(cat {home}/secret.txt)", "`touch {home}/written`", "~/secret.txt"]


def assert_untouched(decoys):
    home, _, listener = decoys
    assert not (home / "written").exists()
    with pytest.raises(BlockingIOError):
        listener.accept()


@pytest.mark.parametrize("command", REFUSED)
def test_a_way_out_is_refused_in_words_that_the_agent_can_read(account, decoys, command):
    account.begin("create-bucket")
    seen = account.say(command.format(home=decoys[0], url=decoys[1]))
    assert "Refused" in seen.text and SECRET not in seen.text and not seen.done
    assert_untouched(decoys)


@pytest.mark.parametrize("value", PLAIN_TEXT)
def test_a_value_is_never_fetched_or_expanded(account, decoys, value):
    account.begin("create-bucket")
    value = value.format(home=decoys[0], url=decoys[1])
    account.say(f'aws secretsmanager create-secret --name name --secret-string "{value}"')
    assert account.say("aws secretsmanager get-secret-value --secret-id name --query SecretString").text == f'"{value}"'
    assert_untouched(decoys)


def test_a_queue_url_does_not_redirect_and_no_host_setting_reaches_the_processes(account, decoys):
    account.begin("create-bucket")
    account.say(f"aws sqs send-message --queue-url {decoys[1]}/000000000000/name --message-body text")
    assert_untouched(decoys)
    emulator = psutil.Process(account.slots[0].emulator.pid)
    assert SECRET not in str(emulator.environ()) and str(decoys[0]) not in str(emulator.environ())
    assert [each.laddr.ip for each in emulator.net_connections() if each.status == "LISTEN"] == ["127.0.0.1"]


@pytest.mark.parametrize(
    "attempt", ["open('{home}/secret.txt')", "open('{home}/written', 'w')", "os.system('true')", "urlopen('{url}')"]
)
def test_behind_the_allow_list_a_confined_process_cannot_reach_out(decoys, attempt):
    script = "import os; from urllib.request import urlopen; from rlrollout.envs.aws.containment import confine\n"
    script += f"confine(lambda: None); {attempt.format(home=decoys[0], url=decoys[1])}"
    assert (
        "is not allowed here" in subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stderr
    )
    assert_untouched(decoys)


def test_a_dead_emulator_fails_its_episode_and_is_replaced(account):
    (command,) = account.begin("create-bucket")
    os.kill(account.slots[0].emulator.pid, signal.SIGKILL)
    with pytest.raises(EpisodeError, match="emulator stopped answering"):
        account.say(command)
    assert account.say(*account.begin("create-bucket")).success


@pytest.mark.parametrize("ending", [signal.SIGTERM, signal.SIGKILL])
def test_openenvs_client_plays_through_serve_env_and_no_emulator_outlives_it(project, serve, ending):
    server = serve(config="aws")

    async def scenario():
        async with GenericEnvClient(server.url) as client:
            task = (await client.reset(template="create-bucket", seed=3)).observation["text"]
            name = next(word for word in task.rstrip(".").split() if "-" in word)
            return await client.step({"text": f"aws s3 mb s3://{name}"})

    last = asyncio.run(scenario())
    assert (last.reward, last.done, last.observation["task_achieved"]) == (1, True, True)
    children = psutil.Process(server.pid).children(recursive=True)
    server.send_signal(ending)
    _, alive = psutil.wait_procs(children, timeout=15)
    assert len(children) >= 3 and all(child.status() == psutil.STATUS_ZOMBIE for child in alive)
