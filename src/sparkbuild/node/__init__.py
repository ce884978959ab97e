"""What runs on a node, this machine included. It is sent over ssh, so it has only the stdlib."""


class NodeError(Exception):
    """Something that the user can fix. It reaches them with the node's name."""

    def __init__(self, message: str, remedy: str = "") -> None:
        super().__init__(message)
        self.remedy = remedy
