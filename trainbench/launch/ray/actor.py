"""The actor on each node. One per node, since one per GPU would hide the others from NCCL."""

import os
import sys

from trainbench.launch.link import AGENT, Link, Lost


class AgentHost:
    """Passes lines to and from its agent. If the actor dies, the agent's input ends."""

    def __init__(self, node: int, env: dict[str, str], private: bool) -> None:
        inherited = dict(os.environ)
        if private:
            inherited.pop("RAY_AUTH_TOKEN", None)
        self._link = Link([sys.executable, *AGENT, str(node)], inherited | env, name="the agent")

    def write(self, data: bytes) -> None:
        self._link.send(data)

    def read(self) -> list[bytes | Lost]:
        """Waits for at least one line."""
        inbox = self._link.inbox
        return [inbox.get(), *(inbox.get() for _ in range(inbox.qsize()))]

    def close(self) -> None:
        self._link.close()
