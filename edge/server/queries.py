"""The query parameters of the server's routes. An unknown or repeated parameter is an error."""

from collections.abc import Mapping
from typing import Any, Self

from pydantic import Field, ValidationError
from starlette.datastructures import QueryParams
from starlette.exceptions import HTTPException

from thinkomni.audio.io import RAW_ENCODINGS, RawFormat
from thinkomni.edge.screening.windowing import parse_channels
from thinkomni.errors import AudioError
from thinkomni.profile import Mode, Settings, format_validation_error

CALL_ID_PATTERN = r"^[!-~]{1,128}$"  # printable ASCII, so that an ID cannot add a line to the log


class Query(Settings):
    mode: Mode | None = None
    only_channels: str | None = Field(default=None, description="The zero-based channels to examine, as 0,2, or 'all'")
    call_id: str | None = Field(
        default=None, pattern=CALL_ID_PATTERN, description="Identifies the call in events. Defaults to a random UUID"
    )

    @classmethod
    def parse(cls, parameters: QueryParams) -> Self:
        for name in parameters:
            if name not in cls.model_fields:
                raise HTTPException(422, f"unknown query parameter {name!r}; expected {', '.join(cls.model_fields)}")
            if len(values := parameters.getlist(name)) > 1:
                raise HTTPException(422, f"query parameter {name!r} must occur once, got {values}")
        return cls.parse_values(parameters, "query parameter")

    @classmethod
    def parse_values(cls, values: Mapping[str, Any], description: str) -> Self:
        """`description` precedes the name of an invalid value in the error message."""
        try:
            return cls.model_validate({name: value for name, value in values.items() if value or name != "mode"})
        except ValidationError as error:
            raise HTTPException(422, f"{description} {format_validation_error(error)}") from error

    @classmethod
    def get_openapi_parameters(cls) -> list[dict[str, Any]]:
        properties = cls.model_json_schema()["properties"]
        return [{"name": name, "in": "query", "schema": schema} for name, schema in properties.items()]

    def resolve_channels(self, default_channels: tuple[int, ...] | None) -> tuple[int, ...] | None:
        """None selects all channels."""
        if self.only_channels is None:
            return default_channels
        if self.only_channels == "all":
            return None
        try:
            return parse_channels(self.only_channels)
        except ValueError as error:
            raise HTTPException(422, f"only_channels: {error}") from error


class UploadQuery(Query):
    encoding: str | None = Field(default=None, description=f"For a file without a header: {', '.join(RAW_ENCODINGS)}")
    rate: int | None = Field(default=None, description="The sample rate in Hz. Required with `encoding`")
    channels: int | None = Field(default=None, description="The channel count, with `encoding`. Defaults to 1")

    def get_raw_format(self) -> RawFormat | None:
        if self.encoding is None and self.rate is None and self.channels is None:
            return None
        if self.encoding is None or self.rate is None:
            values = f"encoding={self.encoding}, rate={self.rate}"
            raise HTTPException(422, f"raw audio requires both encoding and rate, got {values}")
        try:
            return RawFormat(self.encoding, self.rate, 1 if self.channels is None else self.channels)
        except AudioError as error:
            raise HTTPException(422, str(error)) from error


class StreamQuery(Query):
    encoding: str = "s16le"
    rate: int
    channels: int = 1
