import os
import stat

import msgspec
import pytest
import zmq

from raydeploy.cluster.messages import Abort
from raydeploy.cluster.sockets import Inbox, Node, Outbox, encode
from tests.raydeploy.processes import wait_for

HERE = Node("here", "127.0.0.1")
THERE = Node("there", "127.0.0.1")


@pytest.fixture
def inbox():
    inbox = Inbox(HERE, Abort)
    yield inbox
    inbox.close()


@pytest.mark.parametrize("sender", [HERE, THERE], ids=["ipc", "tcp"])
def test_a_sender_never_waits_for_its_reader_and_loses_nothing(inbox, sender):
    outbox = Outbox(sender, inbox.address)
    messages = [Abort(f"{number:1000}") for number in range(20_000)]
    for message in messages:
        outbox.send(message)
    assert [inbox.receive() for _ in messages] == messages
    outbox.close()


def test_tcp_takes_messages_only_from_holders_of_the_key(inbox):
    guesser = Outbox(THERE, msgspec.structs.replace(inbox.address, key=zmq.curve_keypair()[0]))
    guesser.send(Abort("wrong key"))
    with zmq.Context.instance().socket(zmq.PUSH) as plain:
        plain.linger = 0
        with plain.get_monitor_socket(zmq.EVENT_DISCONNECTED) as disconnections:
            plain.connect(inbox.address.tcp)
            plain.send(encode(Abort("no key")))
            assert disconnections.poll(30_000)
            plain.disable_monitor()
    member = Outbox(THERE, inbox.address)
    member.send(Abort("right key"))
    wait_for(inbox.ready)
    assert inbox.receive() == Abort("right key")
    assert not inbox.ready()
    guesser.close()
    member.close()


def test_the_unix_socket_is_private_and_goes_with_the_inbox(inbox):
    folder = os.path.dirname(inbox.address.ipc.removeprefix("ipc://"))
    assert stat.S_IMODE(os.stat(folder).st_mode) == 0o700
    inbox.close()
    assert not os.path.exists(folder)
