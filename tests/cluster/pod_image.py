"""A container image made by hand: busybox, and links into a /usr that pods may mount from this machine."""

import hashlib
import io
import json
import os
import platform
import re
import subprocess
import sys
import sysconfig
import tarfile
from pathlib import Path

BUSYBOX = "/bin/busybox"


def write_image(path, name, *, env, user_lines, host_files=()):
    """Write it as an archive that `ctr images import` reads. Left to itself, it sleeps, as a pause image must."""
    applets = subprocess.run([BUSYBOX, "--list"], capture_output=True, text=True, check=True).stdout.split()
    links = {folder: f"usr/{folder}" for folder in ("bin", "sbin", "lib", "lib64")}
    links |= {f"usr/bin/{applet}": "/busybox" for applet in applets}
    if host_files:
        links["usr/bin/python3"] = str(Path(sys.executable).resolve())
    files = {"busybox": Path(BUSYBOX).read_bytes(), "etc/passwd": user_lines.encode()}
    files |= {str(target).lstrip("/"): source.read_bytes() for target, source in host_files}
    layer = _archive(files, links, folders=["usr", "usr/bin", "etc", "tmp", "srv"])
    config = {
        "architecture": {"x86_64": "amd64", "aarch64": "arm64"}[platform.machine()],
        "os": "linux",
        "config": {"Cmd": ["/busybox", "sleep", "2147483647"], "Env": [f"{key}={text}" for key, text in env.items()]},
        "rootfs": {"type": "layers", "diff_ids": [f"sha256:{hashlib.sha256(layer).hexdigest()}"]},
    }
    manifest = [{"Config": "config.json", "RepoTags": [name], "Layers": ["layer.tar"]}]
    described = {"config.json": json.dumps(config).encode(), "manifest.json": json.dumps(manifest).encode()}
    path.write_bytes(_archive({"layer.tar": layer, **described}, {}, []))


def python_files():
    """This Python with its standard library and the libraries that they load, as (path in the image, path here)."""
    program, library = Path(sys.executable).resolve(), Path(sysconfig.get_path("stdlib"))
    unwanted = {"site-packages", "test", "idlelib", "tkinter", "lib2to3", "ensurepip"}
    files = [program]
    for folder, inner, names in os.walk(library):
        inner[:] = set(inner) - unwanted
        files += [Path(folder, name) for name in names if name.endswith((".py", ".so", ".pyc")) and ".opt-" not in name]
    linked = subprocess.run(["ldd", program, *library.glob("lib-dynload/*.so")], capture_output=True, text=True).stdout
    files += map(Path, set(re.findall(r"(/\S+) \(0x", linked)))
    return [(re.sub("^/lib", "/usr/lib", str(file)), file) for file in files]


def _archive(files, links, folders):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as archive:

        def add(name, content=b"", **fields):
            member = tarfile.TarInfo(name)
            for field, value in {"mode": 0o1777 if name == "tmp" else 0o755, "size": len(content), **fields}.items():
                setattr(member, field, value)
            archive.addfile(member, io.BytesIO(content))

        for name in folders:
            add(name, type=tarfile.DIRTYPE)
        for name, content in files.items():
            add(name, content)
        for name, target in links.items():
            add(name, type=tarfile.SYMTYPE, linkname=target)
    return buffer.getvalue()
