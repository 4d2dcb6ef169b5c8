"""The real AWS CLI, kept alive from one command to the next. Importing it replaces `botocore`, so only workers do."""

import io
from contextlib import redirect_stderr, redirect_stdout
from functools import cache, lru_cache
from typing import Any

from awscli import clidriver, paramfile
from awscli.customizations.scalarparse import add_scalar_parsers
from awscli.help import HelpCommand
from botocore import xform_name
from botocore.config import Config

from rlrollout.envs.aws.containment import ENDPOINT, REGION
from rlrollout.envs.aws.policy import OPERATIONS, Refusal, check_flags, check_operation
from rlrollout.envs.aws.records import Call
from rlrollout.envs.aws.transport import Transport
from rlrollout.errors import EpisodeError

_SAFE_SUBSCRIPTIONS = ("sqs", "email", "email-json")


class _Planned(BaseException):
    """Carries a request out of the CLI, past its own error handling."""


def _no_manual(*_: Any) -> None:
    raise Refusal("Refused: for the flags, write: aws SERVICE OPERATION help")  # the real manual needs a pager


class _KeptDriver(clidriver.CLIDriver):  # type: ignore[misc]
    """Leaves out what the CLI does once per process, which would pile up here: aliases, logging, file loaders."""

    _parser = None

    def _create_parser(self, command_table: Any) -> Any:
        self._parser = self._parser or super()._create_parser(command_table)
        return self._parser

    def _add_aliases(self, *_: Any) -> None:
        pass

    def _emit_session_event(self, *_: Any) -> None:
        pass

    def _handle_top_level_args(self, args: Any, remaining: Any) -> None:
        clidriver.emit_top_level_args_parsed_event(self.session, args, remaining)


class Cli:
    def __init__(self, transport: Transport) -> None:
        paramfile.LOCAL_PREFIX_MAP.clear()
        paramfile.REMOTE_PREFIX_MAP.clear()
        session = clidriver.create_clidriver().session
        add_scalar_parsers(session)  # times and blobs are printed as they came
        self._driver, self._new_client = _KeptDriver(session), session.create_client
        self._planning = False
        self._calls: list[Call] = []
        self.client = lru_cache(64)(self._make_client)
        self.flags, self.plan = cache(self._flags), lru_cache(4096)(self._plan)
        session.create_client = lambda service_name, region_name=None, **_: self.client(
            service_name, region_name or REGION
        )
        HelpCommand.__call__ = _no_manual
        session.register("before-send", transport.send)
        session.register("provide-client-params", self._before_call)
        session.register("after-call", self._after_call)

    def run(self, words: list[str]) -> tuple[bool, str, list[Call]]:
        """Whether it succeeded, what it printed, and its successful requests."""
        check_flags(words, self.flags(*check_operation(words)))
        self._calls = []
        printed = io.TextIOWrapper(io.BytesIO(), "utf-8", "replace", write_through=True)
        with redirect_stdout(printed), redirect_stderr(printed):
            try:
                code = self._driver.main(words)
            except SystemExit as exit:
                code = exit.code
        printed.seek(0)
        text = printed.read().strip()
        if text.startswith(("Note: AWS CLI version 2", "usage:")) and "\naws: error: " in text:
            text = text[text.index("\naws: error: ") + 1 :]  # the same twelve lines come before every such error
        return not code, text, self._calls

    def request(self, call: Call) -> Any:
        self._calls = []
        return getattr(self.client(call.service, REGION), xform_name(call.operation))(**call.parameters)

    def _plan(self, words: tuple[str, ...]) -> Call:
        """The request that a command would make, so that it can be made again without the parser."""
        self._planning = True
        try:
            raise EpisodeError(self.run(list(words))[1])
        except _Planned as planned:
            call: Call = planned.args[0]
            return call
        except Refusal as refusal:
            raise EpisodeError(str(refusal)) from None
        finally:
            self._planning = False

    def _flags(self, service: str, operation: str) -> tuple[str, ...]:
        assert operation in OPERATIONS[service]
        command = self._driver._get_command_table()[service]
        table = command.subcommand_table if service == "s3" else command._get_command_table()
        arguments = table[operation].arg_table.values()
        return tuple(argument.cli_name for argument in arguments if argument.cli_name.startswith("--"))

    def _make_client(self, service: str, region: str) -> Any:
        config = Config(retries={"total_max_attempts": 1}, s3={"addressing_style": "path"}, inject_host_prefix=False)
        return self._new_client(service, region, endpoint_url=f"http://{ENDPOINT}", config=config)

    def _before_call(self, params: Any, model: Any, context: Any, **_: Any) -> None:
        call = context["rlrollout"] = Call(model.service_model.service_name, model.name, dict(params))
        if call.operation == "Subscribe" and params.get("Protocol") not in _SAFE_SUBSCRIPTIONS:
            raise Refusal(f"Refused: the protocol must be one of {', '.join(_SAFE_SUBSCRIPTIONS)}")
        if call.operation == "ReceiveMessage":
            params["WaitTimeSeconds"] = 0  # a queue's own setting would hold the worker up
        if self._planning:
            raise _Planned(call)

    def _after_call(self, http_response: Any, context: Any, **_: Any) -> None:
        if http_response.status_code < 300:
            self._calls.append(context["rlrollout"])
