"""The worker process: it answers pickled calls from its parent, on its standard streams, until they close."""

from __future__ import annotations

import os
import pickle
import signal
import sys
from typing import Any

from narrowcast.errors import brief


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to handle
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # whatever a runtime prints must not land among the replies
    subject: Any = None
    reply: tuple[str | None, Any]
    while True:
        try:
            keep, target, method, arguments = pickle.load(sys.stdin.buffer)
        except EOFError:
            return
        try:
            value = getattr(target or subject, method)(*arguments)
            subject, reply = (value, (None, None)) if keep else (subject, (None, value))
        except Exception as error:
            reply = brief(error), None
        pickle.dump(reply, replies, protocol=pickle.HIGHEST_PROTOCOL)
        replies.flush()


if __name__ == "__main__":
    main()
