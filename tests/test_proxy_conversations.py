import pytest
from proxying import assistant, user

from rlrollout.proxy.conversations import Context, Conversations, Exchange

LONG = "A reply that is long enough to be nobody else's."


class Desk:
    def __init__(self):
        self.conversations = Conversations(100)

    def ask(self, *messages, reply="fine", session=None, caller=""):
        """Returns the reply that the request answers, if any."""
        self.context = Context(f"{caller}/{session}", session, list(messages), None)
        self.found = self.conversations.answered_by(self.context)
        self.served = Exchange("id", self.context, assistant(reply), reply, None)
        self.conversations.expect_answer(self.served, only_choice=True)
        return self.found and self.found.answer


@pytest.fixture(params=[None, "named"])
def session(request):
    return request.param


@pytest.mark.parametrize("echo", ["Hello  there.\n", "Hello there.", "<think>hm</think> Hello there.", "Hello th"])
def test_a_conversation_is_known_by_its_history_however_the_reply_is_trimmed(echo, session):
    desk = Desk()
    desk.ask(user("hi"), reply=" Hello  there.\n", session=session)
    first = desk.context
    assert desk.ask(user("hi"), assistant(echo), user("thanks"), session=session) == " Hello  there.\n"
    assert (desk.context.conversation, desk.context.number) == (first.conversation, 2)
    assert desk.context.next_state() == user("thanks")


def test_retries_regenerations_and_edits_are_not_feedback(session):
    desk = Desk()
    follow_up = user("hi"), assistant("one"), user("thanks")
    for reply in ("one", "one", "two"):
        assert desk.ask(user("hi"), reply=reply, session=session) is None
    assert desk.ask(*follow_up, session=session) == "one"
    assert desk.ask(*follow_up, session=session) is None and desk.context.number == 2
    assert desk.ask(user("hi"), session=session) is None
    desk.ask(user("new"), reply="three", session=session)
    assert desk.ask(user("new"), assistant("three"), session=session) is None  # a request to go on
    assert desk.ask(user("new"), assistant("three"), user("no"), session=session) == "three"
    assert desk.ask(user("new"), assistant("three"), user("yes"), session=session) is None


def test_the_same_conversation_held_again_counts_again():
    desk = Desk()
    for _ in range(3):
        desk.ask(user("hi"), reply="one")
        assert desk.ask(user("hi"), assistant("one"), user("thanks")) == "one"


def test_two_clients_with_the_same_conversation_at_once_are_each_heard():
    desk = Desk()
    desk.ask(user("hi"), reply="one"), desk.ask(user("hi"), reply="one")
    assert [desk.ask(user("hi"), assistant("one"), user(said)) for said in ("good", "bad")] == ["one", "one"]


def test_an_edited_answer_to_a_short_reply_is_not_credited_to_a_longer_one():
    desk = Desk()
    desk.ask(user("hi"), reply="Yes."), desk.ask(user("hi"), reply="Yes. And more.")
    assert [desk.ask(user("hi"), assistant("Yes."), user(said)) for said in ("good", "bad")] == ["Yes.", None]


def test_two_clients_are_never_mixed():
    desk = Desk()
    desk.ask(user("hi"), reply="for the first"), desk.ask(user("hi"), reply="for the second")
    assert desk.ask(user("something else")) is None
    assert desk.ask(user("hi"), assistant("for the"), user("ambiguous")) is None
    assert desk.ask(user("hi"), assistant("for a stranger"), user("no")) is None
    assert desk.ask(user("hi"), assistant("for the first"), user("no"), caller="another key") is None
    assert desk.ask(user("hi"), assistant("for the first"), user("no"), session="other") is None
    assert desk.ask(user("hi"), assistant("for the first"), user("yes")) == "for the first"


@pytest.mark.parametrize(("reply", "known"), [(LONG, True), ("Yes.", False)])
def test_a_changed_system_message_needs_a_distinctive_reply(reply, known):
    desk = Desk()
    desk.ask({"role": "system", "content": "It is 9:00"}, user("hi"), reply=reply)
    assert (
        bool(desk.ask({"role": "system", "content": "It is 9:01"}, user("hi"), assistant(reply), user("ok"))) == known
    )


def test_a_named_session_needs_no_history():
    desk = Desk()
    desk.ask(user("hi"), reply="one", session="a"), desk.ask(user("hi"), reply="other", session="b")
    assert desk.ask(user("thanks"), reply="two", session="a") == "one"
    assert desk.ask(user("summary"), assistant("rewritten"), user("wrong"), session="a") == "two"
    assert (desk.context.conversation, desk.context.number) == ("a", 3)
