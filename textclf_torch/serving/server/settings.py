"""The server's settings. Imports nothing heavy."""

import os
from dataclasses import dataclass
from typing import Annotated

from msgspec import Meta

from textclf_torch._core.validation import Count, Positive, checked_fields
from textclf_torch.errors import InputError

TOKEN_VARIABLE = "TEXTCLF_TOKEN"


@dataclass(frozen=True)
class ServerSettings:
    host: Annotated[str, Meta(min_length=1, description="an address, such as 127.0.0.1")] = (
        "127.0.0.1"
    )
    port: Annotated[int, Meta(ge=0, le=65535, description="a whole number up to 65535")] = 8000
    allowed_hosts: Annotated[
        list[str] | None, Meta(description="a list of names, such as [example.org]")
    ] = None
    allowed_origins: Annotated[
        list[Annotated[str, Meta(pattern=r"^(\*|[\w-]+://[^/]+/?)$")]] | None,
        Meta(description="a list of origins, such as [https://example.org]"),
    ] = None
    max_texts: Count = 1000
    max_characters: Annotated[
        int, Meta(ge=1, le=10_000_000, description="a whole number from 1 to 10,000,000")
    ] = 100_000
    max_body_megabytes: Positive = 2.0

    def __post_init__(self) -> None:
        checked_fields(self)

    @property
    def max_bytes(self) -> int:
        return round(min(self.max_body_megabytes, 1e9) * 1e6)


def token_from_environment() -> str | None:
    token = os.environ.get(TOKEN_VARIABLE)
    # An empty one is most often a secret that a script failed to fill in.
    if token is not None and not (token and all("!" <= one <= "~" for one in token)):
        raise InputError(
            f"{TOKEN_VARIABLE} is empty, or has a space or a character outside ASCII. "
            "Set it to a long random word, or unset it to serve without a token."
        )
    return token
