"""Settings, from `OPFORGE_*` environment variables."""

from pathlib import Path
from typing import Annotated, Literal, Self

import pydantic
from pydantic import BeforeValidator, Field, NonNegativeFloat, PositiveFloat, PositiveInt
from pydantic_settings import BaseSettings, SettingsConfigDict

from opforge.specs import Limits

# A number of bytes, or one with a unit, such as 2GiB.
Bytes = Annotated[int, BeforeValidator(pydantic.TypeAdapter(pydantic.ByteSize).validate_python), Field(gt=0)]


class Settings(BaseSettings):
    model_config = SettingsConfigDict(
        env_prefix="OPFORGE_", env_ignore_empty=True, hide_input_in_errors=True, allow_inf_nan=False
    )

    home: Path = Path("~/.opforge")
    database_url: str = Field("", repr=False)
    broker_url: str = Field("", repr=False)
    blob_url: str = Field("", repr=False)
    admin_token: Annotated[pydantic.SecretStr, Field(min_length=20)] | None = None
    host_target: str | None = None
    allow_unconfined_builds: bool = False

    log_format: Literal["json", "text"] | None = None
    log_level: Annotated[Literal["debug", "info", "warning", "error"], BeforeValidator(str.lower)] = "info"

    max_tensor_bytes: Bytes = Limits().max_tensor_bytes
    max_json_bytes: Bytes = 16 * 2**20
    max_json_depth: Annotated[int, Field(ge=8, le=200)] = 64
    max_upload_bytes: Bytes = Limits().max_unpacked_bytes
    max_unpacked_bytes: Bytes | None = None
    max_files: PositiveInt = Limits().max_files
    max_nodes: PositiveInt = Limits().max_nodes
    max_image_pixels: PositiveInt = Limits().max_image_pixels
    max_frames: PositiveInt = Limits().max_frames
    max_waiting_jobs: PositiveInt = 5000
    max_build_memory_bytes: Bytes = Limits().max_build_memory_bytes
    build_timeout_seconds: PositiveFloat = Limits().build_timeout_seconds

    warm_pipelines: PositiveInt = 4
    warm_seconds: PositiveFloat = 900

    lease_seconds: PositiveFloat = 15
    max_attempts: PositiveInt = 3
    drain_seconds: NonNegativeFloat = 25

    max_cache_bytes: Bytes = 50 * 2**30
    project_quota_bytes: Bytes = 20 * 2**30
    keep_jobs_days: PositiveFloat = 30
    keep_audit_days: PositiveFloat = 400
    grace_seconds: NonNegativeFloat = 900
    clean_up_seconds: PositiveFloat = 60

    @pydantic.model_validator(mode="after")
    def _fill_defaults(self) -> Self:
        self.home = self.home.expanduser().resolve()
        self.database_url = self.database_url or f"sqlite:///{self.home / 'opforge.db'}"
        self.broker_url = self.broker_url or f"sqla+sqlite:///{self.home / 'broker.db'}"
        self.max_unpacked_bytes = self.max_unpacked_bytes or self.max_upload_bytes
        return self

    @property
    def stall_seconds(self) -> float:
        """How long a write to the object store may make no progress before it counts as dead."""
        return max(self.grace_seconds, self.lease_seconds)

    @property
    def limits(self) -> Limits:
        return Limits(**self.model_dump(include=set(Limits.model_fields)))
