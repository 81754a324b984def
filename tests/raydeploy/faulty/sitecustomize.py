"""On a server's PYTHONPATH, gives its shards two faults that a prompt sets off."""

import os
import time

from raydeploy.cluster.sockets import Inbox

FATAL = [101, 102, 103, 104]
HANGING = [111, 112, 113, 114]
_receive = Inbox.receive


def receive(inbox):
    message = _receive(inbox)
    for chunk in getattr(message, "chunks", ()):
        if chunk.tokens == FATAL:
            os._exit(1)
        if chunk.tokens == HANGING:
            hang_in_the_test()
    return message


def hang_in_the_test():
    time.sleep(3600)


Inbox.receive = receive
