"""The service's settings. Each is also an environment variable: `TAGLOOM_` and its name in upper case."""

import re
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import Field, SecretStr, ValidationError, ValidationInfo, field_validator
from pydantic_settings import BaseSettings, NoDecode, SettingsConfigDict

from tagloom.cpus import get_cpu_count
from tagloom.errors import UsageError

ENVIRONMENT_PREFIX = "TAGLOOM_"

_ORIGIN_PATTERN = re.compile(r"[a-z][a-z0-9+.-]*://(\[[0-9a-f:.]+\]|[\w.-]+)(:\d+)?", re.ASCII)
_DEFAULT_PORT_PATTERN = re.compile(r"^(http://.*):80$|^(https://.*):443$")


class ServiceSettings(BaseSettings):
    """`docs/operations.md` explains each. A variable that is set but empty counts as unset."""

    model_config = SettingsConfigDict(env_prefix=ENVIRONMENT_PREFIX, env_ignore_empty=True, frozen=True)

    model: Path | None = None
    database_url: SecretStr | None = None
    host: str = "127.0.0.1"
    port: int = Field(default=8000, ge=0, le=65535)
    api_key: SecretStr | None = None
    read_only_api_key: SecretStr | None = None
    allow_unauthenticated: bool = False
    allowed_hosts: Annotated[tuple[str, ...], NoDecode] = ()
    cors_origins: Annotated[tuple[str, ...], NoDecode] = ()
    threads: int = Field(default_factory=get_cpu_count, ge=1)
    queue_size: int = Field(default=64, ge=1)
    spool_megabytes: int = Field(default=2048, ge=1)
    upload_timeout_seconds: float = Field(default=30, gt=0)
    reload_seconds: float = Field(default=1, gt=0)
    log_level: Literal["debug", "info", "warning", "error"] = "info"

    @classmethod
    def from_environment(cls, **overrides: object) -> Self:
        """Read the environment, then apply the `overrides` that are not `None`. Raises UsageError if invalid."""
        try:
            return cls(**{name: value for name, value in overrides.items() if value is not None})  # type: ignore[arg-type]
        except ValidationError as error:
            messages = (
                f"{ENVIRONMENT_PREFIX}{str(item['loc'][0]).upper()}: {item['msg'].removeprefix('Value error, ')}"
                for item in error.errors()
            )
            raise UsageError("; ".join(messages)) from None

    @property
    def requires_key(self) -> bool:
        """With only the read-only key, the service accepts no write."""
        return bool(self.api_key or self.read_only_api_key)

    @field_validator("api_key", "read_only_api_key")
    @classmethod
    def _normalize_key(cls, key: SecretStr | None, info: ValidationInfo) -> SecretStr | None:
        if key is not None and not (key := SecretStr(key.get_secret_value().strip())):
            raise ValueError("the key is blank")
        if key and key == info.data.get("api_key"):
            raise ValueError(f"it must differ from {ENVIRONMENT_PREFIX}API_KEY")
        return key

    @field_validator("allowed_hosts", "cors_origins", mode="before")
    @classmethod
    def _split_list(cls, values: object) -> object:
        return values.lower().replace(",", " ").split() if isinstance(values, str) else values

    @field_validator("cors_origins")
    @classmethod
    def _normalize_origins(cls, origins: tuple[str, ...], info: ValidationInfo) -> tuple[str, ...]:
        """Spell each origin as a browser's `Origin` header does."""
        origins = tuple(_DEFAULT_PORT_PATTERN.sub(r"\1\2", origin.removesuffix("/")) for origin in origins)
        if invalid := [origin for origin in origins if origin != "*" and not _ORIGIN_PATTERN.fullmatch(origin)]:
            raise ValueError(f"{invalid[0]!r} is not an origin: expected SCHEME://HOST[:PORT], in ASCII")
        if "*" in origins and not (info.data.get("api_key") or info.data.get("read_only_api_key")):
            raise ValueError(f"'*' requires {ENVIRONMENT_PREFIX}API_KEY, or every site could read the library")
        return origins

    @field_validator("log_level", mode="before")
    @classmethod
    def _lowercase_level(cls, level: object) -> object:
        return level.lower() if isinstance(level, str) else level
