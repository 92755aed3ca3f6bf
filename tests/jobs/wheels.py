"""A folder of wheels, repacked from what is installed, so that uv can work offline."""

import zipfile
from importlib import metadata

from packaging.requirements import Requirement

_WRITTEN_BY_INSTALLERS = ("RECORD", "INSTALLER", "REQUESTED", "direct_url.json")


def repack(names, folder):
    """Write wheels of these distributions and of all that they need."""
    folder.mkdir()
    waiting, seen = [Requirement(name) for name in names], set()
    while waiting:
        wanted = waiting.pop()
        distribution = metadata.distribution(wanted.name)
        if (key := (distribution.name, *sorted(wanted.extras))) not in seen:
            seen.add(key)
            _write_wheel(distribution, folder)
            for needed in map(Requirement, distribution.requires or []):
                if not needed.marker or any(needed.marker.evaluate({"extra": extra}) for extra in ("", *wanted.extras)):
                    waiting.append(needed)


def _write_wheel(distribution, folder):
    info = next(file.parent for file in distribution.files if file.name == "WHEEL" and len(file.parts) == 2)
    tag = [line[5:] for line in distribution.read_text("WHEEL").splitlines() if line.startswith("Tag: ")][-1]
    files = [
        file
        for file in distribution.files
        if file.parts[0] != ".."
        and file.suffix != ".pyc"
        and not (file.parent == info and file.name in _WRITTEN_BY_INSTALLERS)
    ]
    with zipfile.ZipFile(folder / f"{info.stem}-{tag}.whl", "w", strict_timestamps=False) as wheel:
        for file in files:
            wheel.write(file.locate(), str(file))
        wheel.writestr(f"{info}/RECORD", "".join(f'"{file}",,\n' for file in [*files, f"{info}/RECORD"]))
