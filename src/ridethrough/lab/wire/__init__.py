"""What the relay needs to know of a database's protocol."""

from abc import ABC, abstractmethod
from collections.abc import Callable


class Wire(ABC):
    """Follows one connection. It sees each message before it is forwarded, and may change it in place."""

    @property
    def owes_results(self) -> bool:
        """Whether the server has statements left to run that it would give up if its client went."""
        return False

    def opening(self, receive: Callable[[], bytes], answer: Callable[[bytes], None]) -> bytes:
        """Deal with what the client says before the server is connected, and return what to pass on."""
        return b""

    @abstractmethod
    def size_of_next(self, buffer: bytearray) -> int:
        """The size of the first message, or anything beyond the buffer's if that cannot be told yet."""

    @abstractmethod
    def read_requests(self, messages: list[bytearray]) -> list[str]:
        """The texts of the statements that these messages run."""

    @abstractmethod
    def read_replies(self, messages: list[bytearray]) -> bool:
        """Whether, with these, the server has finished and waits for the client."""
