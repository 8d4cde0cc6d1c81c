"""The service's settings. Each is also an environment variable: `TAGLOOM_` and its name in upper case."""

from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import Field, SecretStr, ValidationError, field_validator
from pydantic_settings import BaseSettings, NoDecode, SettingsConfigDict

from tagloom.cpus import get_cpu_count
from tagloom.errors import UsageError

ENVIRONMENT_PREFIX = "TAGLOOM_"


class ServiceSettings(BaseSettings):
    """`docs/operations.md` explains each. A variable that is set but empty counts as unset."""

    model_config = SettingsConfigDict(env_prefix=ENVIRONMENT_PREFIX, env_ignore_empty=True, frozen=True)

    model: Path | None = None
    database_url: SecretStr | None = None
    host: str = "127.0.0.1"
    port: int = Field(default=8000, ge=0, le=65535)
    api_key: SecretStr | None = None
    allow_unauthenticated: bool = False
    allowed_hosts: Annotated[tuple[str, ...], NoDecode] = ()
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
            messages = (f"{ENVIRONMENT_PREFIX}{str(item['loc'][0]).upper()}: {item['msg']}" for item in error.errors())
            raise UsageError("; ".join(messages)) from None

    @field_validator("allowed_hosts", mode="before")
    @classmethod
    def _split_hosts(cls, hosts: object) -> object:
        return hosts.lower().replace(",", " ").split() if isinstance(hosts, str) else hosts

    @field_validator("log_level", mode="before")
    @classmethod
    def _lowercase_level(cls, level: object) -> object:
        return level.lower() if isinstance(level, str) else level
