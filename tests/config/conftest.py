import pytest

from spin.config import find_project, load_set


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    home = tmp_path.resolve() / "home"
    home.mkdir()
    monkeypatch.setenv("HOME", str(home))
    monkeypatch.delenv("XDG_CONFIG_HOME", raising=False)
    return home


@pytest.fixture
def root(home):
    (home / "work").mkdir()
    return home / "work"


@pytest.fixture
def load(root):
    """Write spin.yaml and load one set from it."""

    def load(content, name="s"):
        (root / "spin.yaml").write_bytes(content if isinstance(content, bytes) else content.encode())
        return load_set(name, find_project(root))

    return load
