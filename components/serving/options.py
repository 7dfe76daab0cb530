"""Says where the server listens and how much it takes. It needs none of the `serve` extra, so a dry run checks it."""

import ipaddress
import os
from dataclasses import dataclass, fields
from importlib.util import find_spec

from components.system.errors import RequestError, ResourceError

KEY_VARIABLE = "H3RUN_API_KEY"


@dataclass(frozen=True)
class ServerOptions:
    host: str = "127.0.0.1"
    port: int = 8000  # 0 takes any free one
    allowed_hosts: tuple[str, ...] = ()  # names that clients may call the server by
    max_queue: int = 16  # jobs that wait, besides the one that runs
    max_connections: int = 128
    client_timeout: float = 20  # seconds for which a client may keep the server waiting
    max_uploads: int = 3  # large bodies that are read at once
    max_upload_mib: float = 64  # one request's whole body
    max_picture_megapixels: float = 64  # an uploaded picture, or a frame of an uploaded video
    max_clip_megapixels: float = 400  # width x height x frames, of one window
    max_film_seconds: float = 600  # a job's whole clip, with any part that it continues

    def __post_init__(self) -> None:
        if not 0 <= self.port < 2**16:
            raise RequestError(f"pipeline.port must be from 0 to 65535, not {self.port}.")
        limits = [field.name for field in fields(self) if field.name.startswith("max_")]
        for name in (*limits, "client_timeout"):
            if not 0 < getattr(self, name) < 2**40:
                raise RequestError(f"pipeline.{name} must be a positive number, not {getattr(self, name)}.")
        if not is_loopback(self.host) and not api_key():
            raise RequestError(
                f"pipeline.host={self.host} would let other machines in. Set ${KEY_VARIABLE} to a long secret, or "
                "keep 127.0.0.1 and use an SSH tunnel."
            )

    @property
    def max_upload_bytes(self) -> int:
        return int(self.max_upload_mib * 2**20)


def api_key() -> str | None:
    """Returns the API key, if any. It comes from the environment, since settings are saved in each run's folder."""
    key = os.environ.get(KEY_VARIABLE, "").strip()
    if not (key.isascii() and key.isprintable()):
        raise RequestError(f"${KEY_VARIABLE} must be printable ASCII, since it travels in a header.")
    return key or None


def as_address(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    """Parses an IP address. Returns None for a host name."""
    try:
        return ipaddress.ip_address(host)
    except ValueError:
        return None


def is_loopback(host: str) -> bool:
    address = as_address(host)
    return address.is_loopback if address else host == "localhost"


def require_extra() -> None:
    """Refuses to serve if the packages of the `serve` extra are missing."""
    if not all(map(find_spec, ("fastapi", "uvicorn", "python_multipart"))):
        raise ResourceError("pipeline=serve needs FastAPI and Uvicorn. Install them with: pip install 'h3run[serve]'")
