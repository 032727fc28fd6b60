"""Builds a wheel for each target, with a payload of precompiled kernels, and merges them into one."""

import argparse
import json
import os
import platform
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import wheel_files
from wheel_files import PAYLOADS, Member, Refusal, Wheel

ROOT = Path(__file__).resolve().parents[1]
VENV = ROOT / ".venv"
MACHINE = platform.machine()

# Kernels do not depend on a shape, but the choice among them does. Other shapes take the best of these.
COMMON = ["int4:4096x4096", "int4:28672x4096", "int4:4096x14336", "uint4:4096x4096"]


def run(*words: object, **environment: str) -> None:
    path = f"{VENV / 'bin'}{os.pathsep}{os.environ['PATH']}"
    if subprocess.run(list(map(str, words)), env=os.environ | {"PATH": path} | environment).returncode != 0:
        raise Refusal(f"this failed: {' '.join(map(str, words))}")


def old_toolchain() -> dict[str, str]:
    """The environment for conda-forge's GCC with glibc 2.28, or nothing where that cannot be had."""
    folder, kind = ROOT / "build/manylinux/toolchain", {"x86_64": "linux-64"}.get(MACHINE, f"linux-{MACHINE}")
    compiler = folder / f"bin/{MACHINE}-conda-linux-gnu-g++"
    if not compiler.exists() and shutil.which("micromamba"):
        packages = [f"gxx_{kind}=13", f"sysroot_{kind}=2.28"]
        subprocess.run(["micromamba", "create", "-qy", "-p", folder, "-c", "conda-forge", *packages])
    if not compiler.exists():
        print("micromamba gave no sysroot, so the wheel will need this system's glibc", file=sys.stderr)
        return {}
    for specs in folder.glob("lib/gcc/*/*/specs"):  # they would put this folder on the libraries' search path
        specs.write_text(specs.read_text().replace(f"-rpath {folder}/lib", ""))
    return {
        "CXX": str(compiler),
        "CXXFLAGS": f"-pthread -idirafter /usr/include -ffile-prefix-map={folder}=.",
        "LDFLAGS": "-pthread -static-libstdc++ -Wl,--exclude-libs,ALL -Wl,--gc-sections",
        "CMAKE_INCLUDE_PATH": "/usr/include",
        "CMAKE_LIBRARY_PATH": f"/usr/lib/{MACHINE}-linux-gnu",
    }


def build_base(work: Path) -> Wheel:
    """All that the wheels share."""
    run(ROOT / "scripts/setup", "release", BITLATHE_SETUP="tools")
    toolchain = old_toolchain()
    folder = ROOT / ("build/manylinux/wheel" if toolchain else "build/wheel")
    options = ["--quiet", "--no-build-isolation", "--no-deps", "--config-settings", f"build-dir={folder}"]
    run("pip", "wheel", *options, "--wheel-dir", work / "plain", ROOT, **toolchain)
    wanted = ["--plat", f"manylinux_2_28_{MACHINE}", "--only-plat"] if toolchain else []
    run("auditwheel", "repair", *wanted, "--wheel-dir", work / "tagged", *(work / "plain").iterdir())
    (path,) = (work / "tagged").iterdir()
    run("abi3audit", "--strict", path)
    return wheel_files.read(path)


def unpacked_command(base: Wheel, folder: Path) -> Path:
    """The payloads are made by the very library that will load them."""
    for name, member in base.members.items():
        if name.startswith(("bitlathe/bin/", "bitlathe/lib/lib")) and ".." not in name:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(member.data)
            (folder / name).chmod(0o755)
    for packages in [] if "CUDA_HOME" in os.environ else list(VENV.glob("lib/*/site-packages/nvidia"))[:1]:
        (folder / "nvidia").symlink_to(packages)
    return folder / "bitlathe/bin/bitlathe"


def payload(command: Path, target: str, given: argparse.Namespace) -> bytes | None:
    """None if the target's compiler cannot do the smallest job."""
    file = command.with_name("kernels.bundle")
    create: list[str | Path] = [command, "bundle", "create", "--target", target, "-o", file]
    trial = subprocess.run([*create, "int4:16x256", "--max-m=1", "--dtype=float16"], capture_output=True, text=True)
    if trial.returncode != 0:
        print(f"Skipping {target}, as its toolchain cannot compile the smallest job:\n{trial.stderr}", file=sys.stderr)
        return None
    print(f"Compiling the payload for {target}", flush=True)
    run(*create, *(given.source or COMMON), f"--max-m={given.max_m}", f"--dtype={given.dtype}")
    if given.key:
        run(command, "bundle", "sign", file, "--key", given.key)
    return file.read_bytes()


def build(given: argparse.Namespace, work: Path) -> list[Wheel]:
    base = wheel_files.read(given.base) if given.base else build_base(work)
    if base.payloads or base.unrecorded:
        raise Refusal(f"{base.origin} has payloads already, or is not as its RECORD says")
    command = unpacked_command(base, work / "base")
    known = json.loads(subprocess.check_output([command, "info", "--json"]))["targets"]
    known = [name for name in known if name.startswith(("cuda:", "hip:", "cpu:"))]
    targets = list(dict.fromkeys(name.strip().lower() for name in given.target))
    if unknown := [name for name in targets if name not in known]:
        raise Refusal(f"there is no payload for {unknown[0]!r}; the targets are {', '.join(known)}")
    wheels = []
    for target in targets:
        if (kernels := payload(command, target, given)) is not None:
            folder = target.replace(":", "-")
            wheel = Wheel(target, base.members | {f"{PAYLOADS}{folder}/kernels.bundle": Member(kernels)})
            wheels.append(wheel_files.read(wheel_files.write(wheel, given.out_dir / folder)))
    if not wheels:
        raise Refusal("no target could be built")
    return wheels


def main() -> None:
    parser = argparse.ArgumentParser("scripts/build_wheel", description=__doc__)
    job = parser.add_mutually_exclusive_group(required=True)
    job.add_argument("--target", action="append", help="such as cuda:sm_90; give it once for each")
    job.add_argument("--merge", type=Path, nargs="+", action="extend", metavar="WHEEL", help="only merge these")
    parser.add_argument("--out-dir", type=Path, required=True, help="gets the wheel, and a folder for each target's")
    parser.add_argument("--source", action="append", help=f"as for `bitlathe bundle create` [{' '.join(COMMON)}]")
    parser.add_argument("--dtype", default="float16,bfloat16,float32", help="the types of x [%(default)s]")
    parser.add_argument("--max-m", type=int, default=4096, help="the most rows of x [%(default)s, which covers all]")
    parser.add_argument("--key", type=Path, help="a secret key to sign the payloads with")
    parser.add_argument("--base", type=Path, metavar="WHEEL", help="add the payloads to this one, and build no other")
    given = parser.parse_args()
    for name in ["source", "dtype", "max_m", "key", "base"] if given.merge else []:
        if getattr(given, name) != parser.get_default(name):
            parser.error(f"--{name.replace('_', '-')} goes with --target; --merge changes no payload")
    try:
        with tempfile.TemporaryDirectory() as work:
            wheels = list(map(wheel_files.read, given.merge)) if given.merge else build(given, Path(work))
        print(wheel_files.write(wheel_files.merge(wheels), given.out_dir))
    except (Refusal, OSError) as error:
        sys.exit(f"build_wheel: {error}")


if __name__ == "__main__":
    main()
