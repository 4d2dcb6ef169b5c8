"""What a command may be: the allowed operations and flags. Whatever is not listed here is refused."""

import re
import shlex
from collections.abc import Collection

from rlrollout.errors import suggest

# None of these runs code, reads or writes a file, or has the emulator call out.
_OPERATIONS = {
    "cloudwatch": """delete-alarms describe-alarms disable-alarm-actions enable-alarm-actions list-metrics
        put-metric-alarm put-metric-data""",
    "dynamodb": """create-table delete-item delete-table describe-continuous-backups describe-table
        describe-time-to-live get-item list-tables list-tags-of-resource put-item query scan tag-resource
        untag-resource update-continuous-backups update-item update-table update-time-to-live""",
    "ecr": """create-repository delete-lifecycle-policy delete-repository describe-repositories get-lifecycle-policy
        list-images put-image-scanning-configuration put-image-tag-mutability put-lifecycle-policy""",
    "events": """create-event-bus delete-event-bus delete-rule describe-event-bus describe-rule disable-rule enable-rule
        list-event-buses list-rules list-targets-by-rule put-rule put-targets remove-targets""",
    "iam": """add-user-to-group attach-group-policy attach-role-policy attach-user-policy create-access-key create-group
        create-policy create-role create-user delete-access-key delete-group delete-policy delete-role
        delete-role-policy delete-user delete-user-policy detach-group-policy detach-role-policy detach-user-policy
        get-group get-policy get-role get-role-policy get-user get-user-policy list-access-keys
        list-attached-group-policies list-attached-role-policies list-attached-user-policies list-groups
        list-groups-for-user list-policies list-role-policies list-roles list-user-policies list-user-tags list-users
        put-role-policy put-user-policy remove-user-from-group tag-role tag-user untag-role untag-user
        update-access-key update-assume-role-policy""",
    "kinesis": """add-tags-to-stream create-stream decrease-stream-retention-period delete-stream describe-stream
        describe-stream-summary increase-stream-retention-period list-shards list-streams list-tags-for-stream
        put-record""",
    "logs": """create-log-group create-log-stream delete-log-group delete-log-stream delete-retention-policy
        describe-log-groups describe-log-streams get-log-events put-log-events put-retention-policy""",
    "s3": "ls mb rb",
    "s3api": """create-bucket delete-bucket delete-bucket-encryption delete-bucket-lifecycle delete-bucket-policy
        delete-bucket-tagging delete-object delete-public-access-block get-bucket-encryption
        get-bucket-lifecycle-configuration get-bucket-location get-bucket-policy get-bucket-tagging
        get-bucket-versioning get-public-access-block head-bucket head-object list-buckets list-objects list-objects-v2
        put-bucket-encryption put-bucket-lifecycle-configuration put-bucket-policy put-bucket-tagging
        put-bucket-versioning put-object put-public-access-block""",
    "secretsmanager": """create-secret delete-secret describe-secret get-secret-value list-secrets put-secret-value
        restore-secret tag-resource untag-resource update-secret""",
    "sns": """create-topic delete-topic get-topic-attributes list-subscriptions list-subscriptions-by-topic
        list-tags-for-resource list-topics publish set-topic-attributes subscribe tag-resource unsubscribe""",
    "sqs": """create-queue delete-message delete-queue get-queue-attributes get-queue-url list-queue-tags list-queues
        purge-queue receive-message send-message set-queue-attributes tag-queue untag-queue""",
    "ssm": "delete-parameter describe-parameters get-parameter get-parameters get-parameters-by-path put-parameter",
    "sts": "get-caller-identity",
}
OPERATIONS = {service: names.split() for service, names in _OPERATIONS.items()}

GLOBAL_FLAGS = frozenset({"--region", "--output", "--query", "--no-paginate"})
WITHHELD_FLAGS = frozenset({"--body", "--cli-input-json", "--generate-cli-skeleton", "--wait-time-seconds"})
MAX_COMMAND_CHARACTERS = 8192

_VALUE_WITH_A_DASH = re.compile(r"-\d+(\.\d+)?")
_THOUGHT = re.compile(r"\A.*</think>|<think>.*\Z", re.DOTALL)
_COMMAND_LINE = re.compile(r"^[ \t`$]*(aws\b.*?)[ \t`\r]*$", re.MULTILINE)
_SHELL_WORDS = frozenset({"|", "||", "&", "&&", ";", ">", ">>", "<"})


class Refusal(Exception):
    """Its text is what the agent is shown."""


def find_command(reply: str) -> str | None:
    """The first line that starts with `aws`, outside any reasoning."""
    match = _COMMAND_LINE.search(re.sub(r"\\\r?\n", " ", _THOUGHT.sub("", reply[: 16 * MAX_COMMAND_CHARACTERS])))
    return match[1] if match else None


def split_command(command: str) -> list[str]:
    """The words after `aws`. There is no shell: quotes group words, and nothing is expanded."""
    if len(command) > MAX_COMMAND_CHARACTERS:
        raise Refusal(f"a command may have {MAX_COMMAND_CHARACTERS} characters")
    try:
        words = shlex.split(command)
    except ValueError as error:
        raise Refusal(f"cannot read the command: {error}") from None
    if words[:1] != ["aws"]:
        raise Refusal("a command starts with 'aws'")
    if _SHELL_WORDS.intersection(words):
        raise Refusal("there is no shell, so give one command alone")
    if any("file://" in word or "fileb://" in word for word in words):
        raise Refusal("there are no local files, so give the value itself")
    words = [word for word in words[1:] if word != "--no-cli-pager"]
    leading = 0  # global flags may come before the service
    while words[leading : leading + 1] and words[leading].partition("=")[0] in GLOBAL_FLAGS:
        leading += 1 if "=" in words[leading] or words[leading] == "--no-paginate" else 2
    return words[leading:] + words[:leading]


def check_operation(words: list[str]) -> tuple[str, str]:
    service, operation = [*words, "", ""][:2]
    if service not in OPERATIONS:
        raise Refusal(f"the service '{service}' is not available. {suggest(service, OPERATIONS)}")
    if operation not in OPERATIONS[service]:
        raise Refusal(f"'{service} {operation}' is not available. {suggest(operation, OPERATIONS[service])}")
    return service, operation


def check_flags(words: list[str], own_flags: Collection[str]) -> None:
    """Flags must be spelt in full, since the CLI would take `--end` for `--endpoint-url`."""
    allowed = {*own_flags, *GLOBAL_FLAGS} - WITHHELD_FLAGS
    for word in words:
        flag = word.partition("=")[0]
        if word.startswith("-") and flag not in allowed and not _VALUE_WITH_A_DASH.fullmatch(word):
            raise Refusal(f"the flag {flag} is not available. {suggest(flag, allowed)}")
