"""Keys, signatures and the measurement log."""

import hashlib
import subprocess

import bitlathe as bl
import pytest
from conftest import command, needs_programs, python
from test_bundles import CALL, LINEAR, bundle, create, with_no_compiler

SEAL = 96  # bytes


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """With two keys, a plain bundle, and one that the first key has signed."""
    made = tmp_path_factory.mktemp("trust")
    for name in ("key", "other"):
        bundle("keygen", "-o", made / name)
    bundle("sign", create(made / "plain", LINEAR, "--target=cpu:scalar"), "--key", made / "key", "-o", made / "signed")
    return made


def test_any_changed_byte_and_any_cut_are_refused(folder, tmp_path):
    whole = (folder / "signed").read_bytes()
    changed = [whole[:i] + bytes([whole[i] ^ 1 << i % 8]) + whole[i + 1 :] for i in range(len(whole))]
    for damaged in [*changed, *(whole[:size] for size in range(len(whole))), whole + b"\0", whole + bytes(SEAL)]:
        (tmp_path / "b").write_bytes(damaged)
        with pytest.raises(ValueError, match="damaged|not signed|no bundle"):
            bl.load_bundle(tmp_path / "b", trusted_keys=[folder / "key.pub"])
        if damaged != whole[:-SEAL]:
            with pytest.raises(ValueError, match="damaged|no bundle"):
                bl.load_bundle(tmp_path / "b")


def test_who_must_have_signed(folder, tmp_path):
    both = tmp_path / "both"
    assert len(bundle("sign", folder / "signed", "--key", folder / "other", "-o", both)["signers"]) == 2
    for path, key, passes in [
        ("signed", "key", True),
        ("signed", "other", False),
        ("plain", "key", False),
        (both, "key", True),
        (both, "other", True),
    ]:
        done = command("bundle", "verify", folder / path, "--key", folder / f"{key}.pub")
        assert (done.returncode == 0, "not signed by a trusted key" in done.stderr) == (passes, not passes)
    for keys, words in [([], "is empty"), ([folder / "key"], "is a secret key"), ([folder / "plain"], "is no key")]:
        with pytest.raises(ValueError, match=words):
            bl.load_bundle(folder / "signed", trusted_keys=keys)


def test_a_key_is_private_is_never_replaced_and_may_be_retyped(folder, tmp_path):
    assert (folder / "key").stat().st_mode & 0o077 == 0
    assert "never replaced" in command("bundle", "keygen", "-o", folder / "key").stderr
    assert (
        "would replace the source"
        in command("bundle", "sign", folder / "plain", "--key", folder / "key", "-o", folder / "key").stderr
    )
    (tmp_path / "typed").write_text("\ufeff\r\n" + (folder / "key.pub").read_text().upper().replace("\n", "\t\r\n"))
    bundle("verify", folder / "signed", "--key", tmp_path / "typed")


@needs_programs("openssl")
def test_the_signature_is_ed25519_by_another_implementation(folder, tmp_path):
    whole = (folder / "signed").read_bytes()
    (tmp_path / "key").write_bytes(bytes.fromhex("302a300506032b6570032100") + whole[-SEAL:-64])
    (tmp_path / "head").write_bytes(whole[:98])
    (tmp_path / "signature").write_bytes(whole[-64:])
    words = "openssl pkeyutl -verify -pubin -keyform DER -inkey key -rawin -in head -sigfile signature"
    subprocess.run(words.split(), cwd=tmp_path, check=True)


def test_the_checked_bytes_run_whatever_becomes_of_the_file(folder, tmp_path):
    path = tmp_path / "b"
    path.write_bytes((folder / "signed").read_bytes())
    script = f"""{CALL}
    loaded = bl.load_bundle({str(path)!r})
    with open({str(path)!r}, "r+b") as file:
        file.write(bytes({path.stat().st_size}))
    loaded.kernels["linear"](x, w, y)
    print(float(y.sum()))
    """
    keys = f"{folder}/other.pub:{folder}/key.pub"
    assert with_no_compiler(tmp_path, script, BITLATHE_TRUSTED_KEYS=keys) == ("1200.0", {"native cpu:scalar"})


def test_with_trusted_keys_nothing_unsigned_is_loaded(folder, tmp_path):
    trust = {"BITLATHE_TRUSTED_KEYS": str(folder / "other.pub")}
    for given in (None, [str(folder / "key.pub")]):
        done = python(f"import bitlathe as bl; bl.load_bundle({str(folder / 'signed')!r}, {given})", **trust)
        assert "not signed by a trusted key" in done.stderr
    words = ["compile", LINEAR, "--target=cpu:scalar", "--emit=binary", "-o", tmp_path / "k"]
    (tmp_path / "cxx").write_text(f'#!/bin/sh\n[ "$1" = -v ] || echo >> {tmp_path}/runs\nexec c++ "$@"\n')
    cache = {"BITLATHE_CACHE_DIR": str(tmp_path / "cache"), "CXX": f"sh {tmp_path}/cxx"}
    for environment, runs in [({}, 1), ({}, 1), (trust, 2)]:
        assert command(*words, **cache, **environment).returncode == 0 and len((tmp_path / "runs").read_text()) == runs
    assert "BITLATHE_TRUSTED_KEYS: cannot read" in command(*words, BITLATHE_TRUSTED_KEYS="/nowhere").stderr


def test_the_measurement_log_can_be_replayed(folder, tmp_path):
    log = tmp_path / "log"
    script = f"{CALL}    bl.load_bundle({str(folder / 'plain')!r}).kernels['linear'](x, w, y, BM=CHOICE)"
    for choice in ("64", "64", "32"):
        assert python(script.replace("CHOICE", choice), BITLATHE_MEASUREMENT_LOG=str(log)).returncode == 0
        assert (command("bundle", "replay", log, "--bundle", folder / "plain").returncode == 0) == (choice == "64")
    heading, *lines = log.read_text().splitlines()
    aggregate = "0" * 64
    for line in lines:
        aggregate = hashlib.blake2b(f"{aggregate} {line[65:]}".encode(), digest_size=32).hexdigest()
    assert bundle("replay", log) == {"aggregate": aggregate, "kernels": 3}
    log.write_text("\n".join([heading, lines[0], lines[2]]))
    assert "log:3: this line does not follow" in command("bundle", "replay", log).stderr
    refused = python(script.replace("CHOICE", "64"), BITLATHE_MEASUREMENT_LOG=str(tmp_path / "no/log"))
    assert "cannot add to the measurement log" in refused.stderr


@pytest.mark.parametrize("name", ["BITLATHE_TRUSTED_KEYS", "BITLATHE_MEASUREMENT_LOG"])
def test_an_empty_setting_does_not_turn_the_checks_off(name, folder):
    done = python(f"{CALL}    bl.load_bundle({str(folder / 'plain')!r}).kernels['linear'](x, w, y)", **{name: ""})
    assert done.returncode == 1 and name in done.stderr.splitlines()[-1]


def test_a_large_file_that_is_no_bundle_is_refused_by_its_first_bytes(tmp_path):
    with open(tmp_path / "large", "wb") as file:
        file.truncate(1 << 40)
    assert "no bundle" in command("bundle", "inspect", tmp_path / "large").stderr
