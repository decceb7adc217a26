"""Which files hold credentials: by their well-known names, and private keys by their content too."""

from __future__ import annotations

import functools
import os
import re
import stat

_FOLDERS = re.compile(r"\.env.*|\.(ssh|aws|azure|gnupg|kube|secrets|password-store)")
_NAMES = re.compile(
    r"""
    \.env.* | \.dev\.vars.* | \.secrets | _netrc | kubeconfig | pgpass\.conf | id_(rsa|dsa|ecdsa|ed25519)(_sk)?
    | \.(npmrc|pypirc|netrc|git-credentials|pgpass|my\.cnf|htpasswd|dockercfg|s3cfg|boto|terraformrc|databrickscfg)
    | \.vault[-_](token|pass.*)
    | credentials | (.*[._-])?credentials\.(json|ya?ml|toml|ini|csv|tfrc\.json)
    | \.?secrets\.(json|ya?ml|toml|ini) | client_secret.*\.json
    | .*\.(env|key|p12|pfx|ppk|jks|keystore|keytab|kdbx|kubeconfig|tfvars|tfstate|tfstate\..*)
    """,
    re.VERBOSE | re.DOTALL,
)
_PLACES = {
    (".docker", "config.json"),
    (".m2", "settings.xml"),
    (".gradle", "gradle.properties"),
    (".composer", "auth.json"),
    (".codex", "auth.json"),
    (".config", "gcloud"),
    (".config", "gh"),
    ("huggingface", "token"),
}
"""Names that are secret only in a folder of a certain name."""
_NAMES_IN_PLACES = {name for _, name in _PLACES}
_TEMPLATES = re.compile(r".*\.(example|sample|template)|(.*\.)?(example|sample|template)\.env")

_KEY_SUFFIXES = {"", "pem", "p8", "pk8", "asc", "crt", "cer", "json", "yaml", "yml", "txt", "bak", "old", "secret"}
_KEY_WORDS = re.compile("key|priv|rsa|dsa|ed25519")
_KEY = re.compile(
    rb'(^(\xef\xbb\xbf)?[ \t]*|"private_?key"\s*:\s*")'
    rb"(-----BEGIN [A-Z0-9 ]*PRIVATE KEY|PuTTY-User-Key-File-|AGE-SECRET-KEY-1)",
    re.MULTILINE | re.IGNORECASE,
)
_LARGEST_KEY_FILE = 2**16


def spelling(name: str) -> str:
    """A name as the most lenient file system reads it."""
    return name.partition(":")[0].rstrip(". ").casefold()


def is_secret_folder(parent: str, name: str) -> bool:
    name = spelling(name)
    return bool(_FOLDERS.fullmatch(name)) or _is_in_its_place(parent, name)


def may_be_secret(name: str) -> bool:
    """False if no file of this name is secret by its own name or content, wherever it lies."""
    plain, is_secret, may_be_a_key = _read_name(name)
    return is_secret or may_be_a_key or plain in _NAMES_IN_PLACES


def is_secret_file(parent: str, name: str, content: bytes | None = None) -> bool:
    """Whether the file `name` in the folder `parent` is secret, or would be with this content. It need not exist."""
    plain, is_secret, may_be_a_key = _read_name(name)
    if is_secret or _is_in_its_place(parent, plain):
        return True
    if not may_be_a_key:
        return False
    if content is not None:
        return len(content) <= _LARGEST_KEY_FILE and bool(_KEY.search(content))
    path = f"{parent}{os.sep}{name}"
    try:
        found = os.lstat(path)
        if not stat.S_ISREG(found.st_mode) or found.st_size > _LARGEST_KEY_FILE:
            return False
        return _holds_a_key(path, found.st_size, found.st_ctime_ns)
    except (OSError, ValueError):
        return False


@functools.lru_cache(2**16)
def _read_name(name: str) -> tuple[str, bool, bool]:
    """Its spelling, whether it is secret, and whether it is worth opening. Opening every file would slow each walk."""
    plain = spelling(name)
    is_secret = bool(_NAMES.fullmatch(plain)) and not _TEMPLATES.fullmatch(plain)
    suffix = plain[1:].rpartition(".")[2] if "." in plain[1:] else ""
    return plain, is_secret, suffix in _KEY_SUFFIXES or bool(_KEY_WORDS.search(plain))


def _is_in_its_place(parent: str, name: str) -> bool:
    return name in _NAMES_IN_PLACES and (spelling(os.path.basename(parent)), name) in _PLACES


@functools.lru_cache(2**16)
def _holds_a_key(path: str, *version: int) -> bool:
    with open(path, "rb") as file:
        content = file.read(_LARGEST_KEY_FILE)
    return (b"KEY" in content or b"PuTTY" in content) and bool(_KEY.search(content))
