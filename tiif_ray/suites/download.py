"""Download TIIF-Bench into the user's cache. Upstream states no licence, so none of it ships here.

Each split is cached as one zip file, written atomically, so concurrent processes need no lock.
"""

import ast
import io
import logging
import lzma
import os
import tarfile
import tempfile
import zipfile
import zlib
from collections.abc import Callable, Collection, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path, PurePosixPath
from typing import IO
from urllib.parse import quote

from tiif_ray.errors import InputError
from tiif_ray.suites.official import (
    COMMIT,
    COUNTS,
    REPOSITORY,
    get_file_names,
    parse_official_suite,
)
from tiif_ray.suites.suite import Suite
from tiif_ray.utils.paths import get_cache_directory
from tiif_ray.utils.text_io import read_bytes, write_bytes

log = logging.getLogger(__name__)

MAX_FILE_BYTES = 8 << 20
MAX_ARCHIVE_BYTES = 4 << 30
ARCHIVE_URL = f"https://github.com/{REPOSITORY}/archive/{COMMIT}.tar.gz"
_FILES_URL = f"https://raw.githubusercontent.com/{REPOSITORY}/{COMMIT}"
_SCRIPT = "eval/eval_with_vlm.py"
_TEMPLATE_NAMES = ("raw_prompt", "raw_prompt_1", "raw_prompt_2")
_OFFLINE_HINT = (
    f"Without access to GitHub, copy github.com/{REPOSITORY} at commit {COMMIT[:7]} to this "
    "machine and run `tiif-ray suite fetch --from PATH`."
)


def get_data_directory() -> Path:
    return get_cache_directory("tiif-bench", COMMIT[:12])


def get_mirror_url() -> str:
    return os.environ.get("TIIF_RAY_MIRROR", "").rstrip("/")


def load_published_suite(split: str) -> Suite:
    """Read one split from the cache, downloading it if it is absent or corrupt."""
    path, names = get_data_directory() / f"{split}.zip", _list_split_files(split)
    if path.exists():
        try:
            return _verify_split(read_copy(path, names, [path]), split, str(path))
        except InputError:
            log.warning("%s is corrupt, and will be downloaded again.", path)
    log.info("Downloading tiif:%s into %s", split, get_data_directory())
    return _cache_split(download_files("data", names), split, "download")


def load_official_templates() -> tuple[str, ...]:
    """Read the official judge's three templates from the cache, downloading them if absent."""
    path = get_data_directory() / _SCRIPT
    if not path.exists():
        _cache_script(download_files("", [_SCRIPT])[_SCRIPT], _SCRIPT)
    return read_templates(path)


def read_templates(path: Path | str) -> tuple[str, ...]:
    """Read the templates from a copy of upstream's judge script, which is parsed and never run."""
    return _parse_templates(read_bytes(Path(path)), str(path))


def fetch_from(source: Path, *, required: bool = True) -> list[Suite]:
    """Cache the splits and templates in `source`. With `required`, it must have a split."""
    names = {_SCRIPT}.union(*map(_list_split_files, COUNTS))
    files = read_copy(source, names, [source / "..", source / "data", source])
    script = files.pop(_SCRIPT, None)
    if not files and required:
        raise InputError(
            f"{source}: contains neither test_prompts nor testmini_prompts. Name a clone or "
            f"archive of github.com/{REPOSITORY}, or its data directory."
        )
    suites = [
        _cache_split(split_files, split, str(source))
        for split in COUNTS
        if (
            split_files := {name: files[name] for name in _list_split_files(split) if name in files}
        )
    ]
    if script is not None:
        _cache_script(script, f"{source}/{_SCRIPT}")
    elif suites and not (get_data_directory() / _SCRIPT).exists():
        log.warning("%s has no %s. Only `protocol: official` needs it.", source, _SCRIPT)
    return suites


def write_cache_file(name: str, data: bytes) -> None:
    try:
        write_bytes(get_data_directory() / name, data)
    except InputError as error:
        raise InputError(f"{error} Set TIIF_RAY_CACHE to a writable directory.") from error


def _list_split_files(split: str) -> list[str]:
    return [name for prompt_type in COUNTS[split] for name in get_file_names(split, prompt_type)]


def _verify_split(files: Mapping[str, bytes], split: str, origin: str) -> Suite:
    if missing := [name for name in _list_split_files(split) if name not in files]:
        raise InputError(f"{origin}: {missing[0]} is missing. Use a complete copy of the data.")
    suite = parse_official_suite(files, split, origin)
    if suite.name != f"tiif:{split}":
        raise InputError(
            f"{origin}: the checksum of {split} is not that of {REPOSITORY} at commit "
            f"{COMMIT[:7]}. Use that commit; to run modified data, name its {split}_prompts "
            "directory as the job's suite."
        )
    return suite


def _cache_split(files: Mapping[str, bytes], split: str, origin: str) -> Suite:
    suite = _verify_split(files, split, origin)
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, data in files.items():
            archive.writestr(name, data)
    write_cache_file(f"{split}.zip", buffer.getvalue())
    return suite


def _cache_script(script: bytes, origin: str) -> None:
    _parse_templates(script, origin)
    write_cache_file(_SCRIPT, script)


def _parse_templates(script: bytes, origin: str) -> tuple[str, ...]:
    try:
        body = ast.parse(script).body
    except (SyntaxError, ValueError, RecursionError) as error:
        raise InputError(f"{origin}: not Python ({error}). Name upstream's {_SCRIPT}.") from error
    constants = {
        ast.unparse(node.targets[0]): str(node.value.value)
        for node in body
        if isinstance(node, ast.Assign) and isinstance(node.value, ast.Constant)
    }
    for name in _TEMPLATE_NAMES:
        if "##YNQuestions##" not in constants.get(name, ""):
            raise InputError(
                f"{origin}: has no string `{name}` that contains ##YNQuestions##. "
                f"Name upstream's {_SCRIPT} at commit {COMMIT[:7]}."
            )
    return tuple(constants[name] for name in _TEMPLATE_NAMES)


def read_copy(source: Path, names: Collection[str], roots: Collection[Path]) -> dict[str, bytes]:
    """Read the files called `names`, which all have the same depth, without extracting anything.

    If `source` is a directory, they are relative to any of `roots`. In an archive, any prefix does.
    """
    files, name_set, depth = {}, set(names), next(iter(names)).count("/") + 1

    def read_member(path: str, open_member: Callable[[], IO[bytes] | None]) -> None:
        name = "/".join(PurePosixPath(path).parts[-depth:])
        if name in name_set and (file := open_member()):
            with file:
                files[name] = file.read(MAX_FILE_BYTES + 1)
            _check_size(len(files[name]), MAX_FILE_BYTES, f"{source}/{name}")

    try:
        if source.is_dir():
            for path in (root / name for root in roots if root.is_dir() for name in names):
                if path.is_file():
                    read_member(path.as_posix(), partial(io.FileIO, path))
        elif zipfile.is_zipfile(source):
            with zipfile.ZipFile(source) as zip_file:
                for member_name in zip_file.namelist():
                    read_member(member_name, partial(zip_file.open, member_name))
        else:
            with tarfile.open(source) as tar_file:
                for member in filter(tarfile.TarInfo.isfile, tar_file):
                    read_member(member.name, partial(tar_file.extractfile, member))
    except (tarfile.TarError, zipfile.BadZipFile, zlib.error, lzma.LZMAError, EOFError) as error:
        raise InputError(f"{source}: not a directory or a complete zip or tar archive.") from error
    except OSError as error:
        raise InputError(f"{source}: {error.strerror or error}.") from error
    return files


def _check_size(size: int, max_bytes: int, origin: str) -> None:
    if size > max_bytes:
        raise InputError(
            f"{origin}: exceeds {max_bytes >> 20} MiB, so it is not TIIF-Bench's file."
        )


def download_files(
    directory: str, names: Collection[str], *, missing_ok: bool = False
) -> dict[str, bytes]:
    """Download `names` from `directory` of the pinned commit."""
    base_url = f"{get_mirror_url() or _FILES_URL}/{directory}".rstrip("/")

    def download_file(name: str) -> bytes:
        buffer = io.BytesIO()
        download(f"{base_url}/{quote(name)}", buffer, MAX_FILE_BYTES)
        return buffer.getvalue()

    with _open_downloader(missing_ok) as download, ThreadPoolExecutor(4) as pool:
        contents = zip(names, pool.map(download_file, names), strict=True)
        return {name: data for name, data in contents if data}


@contextmanager
def download_repository() -> Iterator[Path]:
    """Yield a temporary archive of the pinned commit, for files too many to request one by one."""
    with tempfile.NamedTemporaryFile(suffix=".tar.gz") as file:
        with _open_downloader(missing_ok=False) as download:
            download(ARCHIVE_URL, file, MAX_ARCHIVE_BYTES)
        file.flush()
        yield Path(file.name)


@contextmanager
def _open_downloader(missing_ok: bool) -> Iterator[Callable[[str, IO[bytes], int], None]]:
    """Yield a function that writes a URL to a file, up to a size, and retries transient errors."""
    import httpx2
    from tenacity import retry, retry_if_exception, stop_after_attempt, wait_exponential

    def is_transient(error: BaseException) -> bool:
        if isinstance(error, httpx2.HTTPStatusError):
            return error.response.status_code == 429 or error.response.is_server_error
        return isinstance(error, httpx2.ReadError | httpx2.ReadTimeout | httpx2.RemoteProtocolError)

    @retry(
        retry=retry_if_exception(is_transient),
        stop=stop_after_attempt(4),
        wait=wait_exponential(multiplier=0.5),
        reraise=True,
    )
    def download(url: str, file: IO[bytes], max_bytes: int) -> None:
        file.seek(0)
        file.truncate()
        with client.stream("GET", url) as response:
            if missing_ok and response.status_code == 404:
                return
            for chunk in response.raise_for_status().iter_bytes():
                file.write(chunk)
                _check_size(file.tell(), max_bytes, response.url.path)

    try:
        with httpx2.Client(timeout=httpx2.Timeout(30, connect=10), follow_redirects=True) as client:
            yield download
        return
    except httpx2.HTTPStatusError as error:
        reason = f"status {error.response.status_code} for {error.request.url.path}"
    except (httpx2.HTTPError, httpx2.InvalidURL, OSError) as error:
        reason = str(error) or type(error).__name__
    host = "TIIF_RAY_MIRROR" if get_mirror_url() else "GitHub"  # The URL may contain a password.
    raise InputError(f"Could not download TIIF-Bench from {host}: {reason}. {_OFFLINE_HINT}")
