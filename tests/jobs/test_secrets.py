import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from spin import UsageError
from spin.jobs.secrets import read_env_file
from spin_agent.jobs.output.masking import Masker

SECRET = "s3cr3t-value-of-the-token"
LEAKY = """\
import os, time
token = os.environ["TOKEN"]
print("length", len(token))
for character in token:
    os.write(1, character.encode())
    time.sleep(0.005)
print()
while not os.path.exists("go"):
    time.sleep(0.02)
raise ValueError(token)
"""


def test_a_secret_reaches_the_job_and_nothing_else(world):
    world.write({"leaky.py": LEAKY, ".env": f"export TOKEN='{SECRET}'\n"})
    world.configure({"secrets": ["TOKEN"], "activate": "env > activated"})
    started = world.spin("run", "--all", "--push", "-d", "--", "python3", "leaky.py")
    assert "sending the secret TOKEN to node[0-1]" in started.stderr
    job = started.stdout.strip()
    world.await_log(job, "] ***\n", count=2)
    assert not [process for process in world.cluster.processes() if SECRET in " ".join(process.cmdline)]

    (world.workspace("node1") / "go").touch()
    ended = world.spin("logs", "--follow")
    assert f"[node0] length {len(SECRET)}" in ended.stdout and "ValueError: ***" in ended.stderr
    assert SECRET not in started.stderr + ended.stdout + ended.stderr + world.spin("jobs", job, "--json").stdout
    homes = {world.home(node) for node in world.nodes} | {world.cluster.home("controller")}
    stored = [path for home in homes for path in home.rglob("*") if not path.is_symlink() and path.is_file()]
    assert stored and not [path for path in stored if SECRET.encode() in path.read_bytes()]


def test_the_environment_wins_over_the_env_file(local_world):
    local_world.write({".env": "TOKEN=four\n"})
    result = local_world.spin("run", "--secret", "TOKEN", "--", "sh", "-c", "echo ${#TOKEN}", env={"TOKEN": "seven.."})
    assert result.stdout == "[node0] 7\n"


def test_a_missing_secret_fails_before_anything_starts(local_world):
    local_world.write({"a": ""})
    error = local_world.spin("run", "--push", "--secret", "ABSENT", "--", sys.executable, code=2).stderr
    assert "ABSENT" in error and ".env" in error
    assert not local_world.workspace("node0").exists()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_env_files_are_read_as_people_save_them(tmp_path, encoding, newline):
    text = "A=plain\n# note\n\nexport B = \"two words\" # why\n\tC='$A#é'\nA=plain\nD=x=y"
    (tmp_path / ".env").write_bytes(text.replace("\n", newline).encode(encoding))
    assert read_env_file(tmp_path / ".env") == {"A": "plain", "B": "two words", "C": "$A#é", "D": "x=y"}


@pytest.mark.parametrize("line", [f'B="{SECRET}', f"A={SECRET}"])
def test_a_bad_env_file_names_the_line_without_showing_it(tmp_path, line):
    (tmp_path / ".env").write_text(f"A=1\n\n{line}\n")
    with pytest.raises(UsageError, match=r"\.env:3: ") as caught:
        read_env_file(tmp_path / ".env")
    assert SECRET not in str(caught.value)


@settings(derandomize=True, max_examples=400, deadline=None)
@given(st.lists(st.text("ab", min_size=1, max_size=5), min_size=1, max_size=3), st.lists(st.text("abc", max_size=6)))
def test_masking_does_not_depend_on_how_the_output_is_cut(secrets, writes):
    def masked(pieces):
        masker = Masker(secrets)
        return b"".join(masker.feed(piece.encode()) for piece in pieces) + masker.finish()

    assert masked(writes) == masked(["".join(writes)])
    assert not any(secret.encode() in masked(writes) for secret in secrets)


def test_only_what_may_be_a_secret_is_held_back():
    masker = Masker(["token-123"])
    assert masker.feed(b"loss=1 tok") == b"loss=1 "
    assert masker.feed(b"ens/s=5\n") == b"tokens/s=5\n"
