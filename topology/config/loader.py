"""Reads `dlq.toml`, with `${NAME}` from the environment and `${file:PATH}` from a file."""

import os
import re
import sys
import tomllib
import unicodedata
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from topology.config.app_config import Config, parse_config
from topology.config.parsing import raise_if_errors
from topology.errors import UserError

MAX_FILE_CHARACTERS = 1 << 20
_PLACEHOLDER = re.compile(r"\$\{([^{}]*)\}")
_SECRET_PROPERTY = re.compile(r"password|secret|token|user\.info|key\.pem|passphrase|oauthbearer\.config")
_PATH_PROPERTIES = (
    "ssl.ca.location",
    "ssl.certificate.location",
    "ssl.key.location",
    "ssl.keystore.location",
    "ssl.crl.location",
)


def _read_text(path: Path) -> str:
    try:
        with path.open(encoding="utf-8-sig") as file:
            content = file.read(MAX_FILE_CHARACTERS + 1)
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise UserError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    if len(content) > MAX_FILE_CHARACTERS:
        raise UserError(f"{path} is over 1 MiB, which no configuration needs. Is it the right file?")
    return content


def read_document(path: Path) -> dict[str, Any]:
    if not os.path.exists(path):
        raise UserError(f"{path} does not exist. Create it, or name another file with --config.")
    try:
        return tomllib.loads(_read_text(path))
    except tomllib.TOMLDecodeError as error:
        raise UserError(f"{path} is not valid TOML: {error}. {_suggest_syntax_fix(error)}".rstrip()) from None
    except RecursionError, ValueError:
        raise UserError(f"{path} has a value that is too long, or nested too deeply.") from None


def _suggest_syntax_fix(error: tomllib.TOMLDecodeError) -> str:
    """Return a remedy for `error`. It never quotes the line, which may contain a password."""
    character = error.doc[error.pos : error.pos + 1]
    if character and not character.isascii():
        name = unicodedata.name(character, f"U+{ord(character):04X}").lower()
        return f"There is a {name} there. Use plain spaces and straight quotes."
    if character == "`":
        return "Remove the ``` lines."
    if character == ":":
        return "Write name = value, not name: value."
    if "Unescaped" in error.msg or "hex value" in error.msg:
        return "Put text that has a backslash in single quotes."
    if error.msg.startswith("Cannot"):
        return "That name is set twice."
    if error.msg.startswith("Unclosed"):
        return "A comma, a closing bracket, or the quotes around a duration may be missing."
    return "Text and durations go in straight quotes, and true and false in lower case."


def _expand_placeholders(value: Any, directory: Path, key_path: str, errors: list[str]) -> Any:
    if isinstance(value, dict):
        return {
            key: _expand_placeholders(item, directory, f"{key_path}.{key}".lstrip("."), errors)
            for key, item in value.items()
        }
    if isinstance(value, list):
        return [_expand_placeholders(item, directory, key_path, errors) for item in value]

    def resolve_placeholder(placeholder: re.Match[str]) -> str:
        name = placeholder[1].strip()
        if name.startswith("file:"):
            try:
                return _read_text(directory / name.removeprefix("file:").strip()).rstrip("\n")
            except UserError as error:
                errors.append(f"{key_path}: {error}")
        elif name in os.environ:
            return os.environ[name]
        elif name.isidentifier():
            errors.append(f"{key_path} reads the environment variable {name}, which is not set.")
        else:  # `name` is not quoted, because a default value in it may be a secret
            errors.append(
                f"{key_path} has a ${{...}} that is neither ${{NAME}} nor ${{file:PATH}}. They take no default."
            )
        return ""

    return _PLACEHOLDER.sub(resolve_placeholder, value) if isinstance(value, str) else value


def _resolve_certificate_paths(kafka: dict[str, str], directory: Path) -> dict[str, str]:
    """Resolve relative paths against `directory`. The value "probe" selects the system's certificates and is kept."""
    paths = {
        name: directory / os.path.expanduser(kafka[name])
        for name in _PATH_PROPERTIES
        if kafka.get(name, "") not in ("", "probe")
    }
    unreadable = [name for name, path in paths.items() if not os.access(path, os.R_OK)]
    raise_if_errors(
        [f"kafka.{name} names a file that does not exist or is not readable: {paths[name]}" for name in unreadable]
    )
    return kafka | {name: str(path) for name, path in paths.items()}


def _drop_worker_secrets(document: dict[str, Any], directory: Path) -> None:
    """Remove `webhooks`, `release` and unresolvable keys, which a client may lack. A missing key fails on use."""
    document.pop("webhooks", None)
    document.pop("release", None)
    encryption = document.get("encryption")
    if isinstance(encryption, dict) and isinstance(keys := encryption.get("keys"), dict):
        for key_id in list(keys):
            _expand_placeholders(keys[key_id], directory, key_id, expansion_errors := list[str]())
            if expansion_errors:
                del keys[key_id]


def load_config(
    path: str | Path,
    *,
    worker: bool = False,
    base: Mapping[str, Any] | None = None,
    declared: Mapping[str, Mapping[str, Any]] | None = None,
) -> Config:
    """Load the file at `path`. `base` has defaults for top-level settings; `declared` has the decorators' settings."""
    path = Path(path)
    directory = path.absolute().parent
    document = read_document(path)
    try:
        if not worker:
            _drop_worker_secrets(document, directory)
        document = _expand_placeholders(document, directory, "", expansion_errors := list[str]())
        raise_if_errors(expansion_errors)
        config = parse_config({**(base or {}), **document}, declared)
        config = replace(config, kafka=_resolve_certificate_paths(config.kafka, directory))
        if worker and config.encryption.key not in (None, *config.encryption.keys):
            raise UserError(f"encryption.key is {config.encryption.key!r}, which [encryption.keys] does not list.")
    except UserError as error:
        raise UserError("\n".join(f"{path}: {line}" for line in str(error).splitlines())) from None
    properties = [*config.kafka.items(), *config.registry.items()]
    secrets = {value for name, value in properties if value and _SECRET_PROPERTY.search(name)}
    return replace(
        config, directory=directory, secrets=frozenset(secrets | {webhook.url for webhook in config.webhooks})
    )


def import_reference(reference: Any, directory: Path, setting_name: str) -> Any:
    """Import `package.module:name` or `package.name`, with `directory` on sys.path. Return a non-string unchanged."""
    if not isinstance(reference, str):
        return reference
    if str(directory) not in sys.path:
        sys.path.insert(0, str(directory))
    try:
        return resolve_name(reference if "." in reference or ":" in reference else f"builtins:{reference}")
    except (Exception, SystemExit) as error:
        raise UserError(
            f"{setting_name} is {reference!r}, which does not import: {type(error).__name__}: {error}. "
            f"Write it as module:name, importable from {directory}."
        ) from None
