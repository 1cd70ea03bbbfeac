"""The profiles in ~/.aws, which obstore does not read."""

import configparser
import json
import os
import shlex
from collections.abc import Callable, Mapping
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING

from launcher.errors import StokerError, usage_error
from launcher.files import read_user_text
from launcher.process import probe

if TYPE_CHECKING:
    from obstore.store import S3Credential

NEEDS_THE_CLI = ("role_arn", "sso_session", "sso_start_url", "login_session")
EXPORT_COMMAND = ("aws", "configure", "export-credentials", "--format", "process")


def read_profile() -> dict[str, str]:
    """The keys of the profile in use, from both of its files."""
    name = _profile_name()
    config = _read_sections("AWS_CONFIG_FILE", "~/.aws/config")
    credentials = _read_sections("AWS_SHARED_CREDENTIALS_FILE", "~/.aws/credentials")
    sections = [config.get(name), config.get(f"profile {name}"), credentials.get(name)]
    if name != "default" and sections == [None] * len(sections):
        raise usage_error(f"There is no AWS profile {name}.", "Correct AWS_PROFILE, or unset it.")
    profile = {key: value for section in sections if section for key, value in section.items()}
    # The settings for S3 alone are indented lines under `s3 =`.
    services = config.get(f"services {profile.get('services')}", {})
    for line in f"{profile.get('s3', '')}\n{services.get('s3', '')}".splitlines():
        key, _, value = line.partition("=")
        profile[key.strip()] = value.strip()
    return profile


def has_credentials(profile: Mapping[str, str]) -> bool:
    return any(key in profile for key in ("aws_access_key_id", "credential_process", *NEEDS_THE_CLI))


def profile_credentials() -> Callable[[], "S3Credential"]:
    """A function that gives the profile's credentials. obstore calls it again when they expire."""
    first = [_find_credentials()]  # Now, so that a failure is not hidden inside an error of obstore's.
    return lambda: first.pop() if first else _find_credentials()


def _find_credentials() -> "S3Credential":
    profile = read_profile()
    if any(key in profile for key in NEEDS_THE_CLI):
        return _from_command([*EXPORT_COMMAND, "--profile", _profile_name()])
    if "aws_access_key_id" not in profile:
        return _from_command(shlex.split(profile["credential_process"]))
    return {
        "access_key_id": profile["aws_access_key_id"],
        "secret_access_key": profile.get("aws_secret_access_key", ""),
        "token": profile.get("aws_session_token"),
        "expires_at": None,
    }


def _from_command(command: list[str]) -> "S3Credential":
    try:
        printed = json.loads(probe.run(*command))
        expires = printed.get("Expiration")
        return {
            "access_key_id": printed["AccessKeyId"],
            "secret_access_key": printed["SecretAccessKey"],
            "token": printed.get("SessionToken"),
            "expires_at": datetime.fromisoformat(expires.replace("Z", "+00:00")) if expires else None,
        }
    except (probe.ProbeFailed, ValueError, LookupError, AttributeError, TypeError):
        # What the command printed is left out, since it may hold a key.
        message = f"The AWS profile {_profile_name()} gives no credentials."
        fix = f"See why with `{shlex.join(EXPORT_COMMAND)} > /dev/null`. `aws sso login` renews a session."
        raise StokerError("model-gated", message, fix) from None


def _profile_name() -> str:
    return os.environ.get("AWS_PROFILE") or os.environ.get("AWS_DEFAULT_PROFILE") or "default"


def _read_sections(variable: str, default: str) -> dict[str, dict[str, str]]:
    path = Path(os.path.expanduser(os.environ.get(variable) or default))
    if not os.path.isfile(path):
        return {}
    parser = configparser.RawConfigParser(strict=False)
    try:
        parser.read_string(read_user_text(path, "AWS file"))
    except configparser.Error:  # Its message quotes the line, which may hold a key.
        fix = "Write `key = value` lines under a [section] for each profile."
        raise usage_error(f"{path} is not a valid AWS file.", fix) from None
    return {name: dict(parser[name]) for name in parser.sections()}
