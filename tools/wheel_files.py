"""A wheel as its files, and the merging of wheels that differ only in their payloads."""

import base64
import csv
import email
import hashlib
import io
import os
import re
import zipfile
import zlib
from dataclasses import dataclass, field
from pathlib import Path

PAYLOADS = "bitlathe/payloads/"
PROBE = "bitlathe/lib/libbitlathe_probe.so"
LARGEST = 1 << 30  # bytes in a wheel, unpacked


class Refusal(Exception):
    pass


@dataclass(frozen=True)
class Member:
    data: bytes
    is_executable: bool = False

    def recorded(self) -> list[str]:
        digest = base64.urlsafe_b64encode(hashlib.sha256(self.data).digest()).rstrip(b"=").decode()
        return [f"sha256={digest}", str(len(self.data))]


@dataclass
class Wheel:
    origin: str  # for messages
    members: dict[str, Member]  # all but RECORD
    unrecorded: list[str] = field(default_factory=list)  # files that were not as RECORD said

    @property
    def info(self) -> str:
        folders = {name.removesuffix("/METADATA") for name in self.members if name.endswith(".dist-info/METADATA")}
        if len(folders) != 1 or f"{min(folders)}/WHEEL" not in self.members:
            raise Refusal(f"{self.origin} is no wheel: it needs one .dist-info folder, with METADATA and WHEEL")
        return folders.pop()

    @property
    def payloads(self) -> set[str]:
        return {name.removeprefix(PAYLOADS).partition("/")[0] for name in self.members if name.startswith(PAYLOADS)}

    def file_name(self) -> str:
        """From the metadata, whatever the file was called."""
        about, built = (email.message_from_bytes(self.members[f"{self.info}/{n}"].data) for n in ("METADATA", "WHEEL"))
        tags = [
            ".".join(sorted(set(kind))) for kind in zip(*(t.split("-") for t in built.get_all("Tag", [])), strict=False)
        ]
        parts = [re.sub(r"[-_.]+", "_", about.get("Name", "")).lower(), about.get("Version", ""), *tags]
        if len(parts) != 5 or not all(re.fullmatch(r"[\w.+!]+", part) for part in parts):
            raise Refusal(f"the metadata of {self.origin} gives no name, version and tags: {parts}")
        return "-".join(parts) + ".whl"


def read(path: Path) -> Wheel:

    try:
        with zipfile.ZipFile(path) as archive:
            entries = [entry for entry in archive.infolist() if not entry.is_dir()]
            if sum(entry.file_size for entry in entries) > LARGEST:
                raise Refusal(f"{path} holds more than {LARGEST} bytes")
            members = {e.filename: Member(archive.read(e), bool(e.external_attr >> 16 & 0o100)) for e in entries}
    except (zipfile.BadZipFile, zlib.error) as error:
        raise Refusal(f"{path} is damaged, or is no wheel: {error}") from None
    wheel = Wheel(str(path), members)
    record = members.pop(f"{wheel.info}/RECORD", Member(b"")).data.decode(errors="replace")
    listed = {row[0]: row[1:] for row in csv.reader(record.splitlines()) if row and row[0] != f"{wheel.info}/RECORD"}
    if PROBE not in members:
        raise Refusal(f"{path} lacks the probe, {PROBE}")
    wheel.unrecorded = sorted(
        n for n in {*members, *listed} if n not in members or listed.get(n) != members[n].recorded()
    )
    return wheel


def write(wheel: Wheel, folder: Path) -> Path:
    """The same files give the same bytes."""
    record = io.StringIO()
    names = sorted(wheel.members, key=lambda name: (name.startswith(wheel.info), name))
    rows = [[name, *wheel.members[name].recorded()] for name in names]
    csv.writer(record, lineterminator="\n").writerows([*rows, [f"{wheel.info}/RECORD", "", ""]])
    members = {name: wheel.members[name] for name in names} | {
        f"{wheel.info}/RECORD": Member(record.getvalue().encode())
    }
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / wheel.file_name()
    draft = path.with_suffix(f".{os.getpid()}.tmp")
    try:
        with zipfile.ZipFile(draft, "w") as archive:
            for name, member in members.items():
                entry = zipfile.ZipInfo(name)
                entry.external_attr = (0o100755 if member.is_executable else 0o100644) << 16
                archive.writestr(entry, member.data, zipfile.ZIP_DEFLATED, 9)
        return draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def merge(wheels: list[Wheel]) -> Wheel:
    """Each must be as its RECORD says, or the new RECORD would vouch for damage."""
    first, owners = wheels[0], dict[str, str]()
    for wheel in wheels:
        for payload in sorted(wheel.payloads):
            if payload in owners:
                raise Refusal(f"the payloads overlap: {owners[payload]} and {wheel.origin} both have {payload}")
            owners[payload] = wheel.origin
        shared = sorted(name for name in {*first.members, *wheel.members} if not name.startswith(PAYLOADS))
        if differing := [name for name in shared if first.members.get(name) != wheel.members.get(name)]:
            raise Refusal(f"shared files differ between {first.origin} and {wheel.origin}: {', '.join(differing)}")
    for wheel in wheels:
        if wheel.unrecorded:
            raise Refusal(f"{wheel.origin} is not as its RECORD says: {', '.join(wheel.unrecorded)}")
    return Wheel("the merged wheel", {name: member for wheel in wheels for name, member in wheel.members.items()})
