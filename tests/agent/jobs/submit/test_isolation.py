"""--isolate, shared: and --from."""

import pytest

from tests.cluster import wait_until
from tests.jobs.support import Gate, lines_of, sh


def test_an_isolated_job_keeps_its_code_through_later_pushes(world):
    gate = Gate(world)
    world.write({"version.py": "print('old')\n"})
    job = world.detach("--all", "--push", "--isolate", *sh(f"{gate.wait}; cd /; python3 -m version"))
    world.write({"version.py": "print('new')\n"})
    world.spin("push")
    gate.open()
    assert sorted(world.spin("logs", job, "--follow").stdout.splitlines()) == ["[node0] old", "[node1] old"]


def test_it_sees_shared_paths_live_and_is_told_what_it_will_not_see(local_world):
    local_world.configure(shared=["data/", "cache/"])
    local_world.write({"code": "pushed\n"})
    local_world.spin("run", "--push", *sh("mkdir data out; echo corpus > data/a; touch out/old.pt"))
    script = "cat data/a; ls out 2> /dev/null; echo kept > cache/b; echo edited > code; touch own"
    result = local_world.spin("run", "--isolate", *sh(script))
    assert result.stdout == "[node0] corpus\n"
    assert "will not see out;" in result.stderr
    workspace = local_world.workspace("node0")
    assert [(workspace / name).read_text() for name in ("cache/b", "code")] == ["kept\n", "pushed\n"]
    assert not (workspace / "own").exists()


def test_from_starts_on_a_jobs_nodes_with_its_outputs_and_todays_code(local_world):
    local_world.write({"code": "old\n"})
    local_world.spin(
        "run", "--push", "--nodes", "1", "--isolate", "--name", "first", *sh("mkdir out; echo 1 > out/step")
    )
    local_world.write({"code": "new\n"})
    for _ in range(2):  # the first job's outputs are not written to
        result = local_world.spin("run", "--push", "--from", "first", *sh("cat code out/step; echo 2 > out/step"))
        assert lines_of("node1", result.stdout) == ["new", "1"]


def test_nodes_that_share_a_home_keep_their_jobs_and_logs_apart(own_world):
    world = own_world(3, shared_home=True)
    world.write({"code": "pushed\n"})
    world.spin("push")
    command = sh("echo $SPIN_NODE_NAME; cat code; touch out.$SPIN_NODE_RANK")
    runs = [world.start("run", "--all", *options, *command) for options in ([], ["--isolate"])]
    for run in runs:
        stdout, stderr = run.communicate(timeout=120)
        assert run.returncode == 0, stderr
        assert [lines_of(node, stdout) for node in world.nodes] == [[node, "pushed"] for node in world.nodes]
    assert len(world.json("clean", "--older-than", "0")["removed"]) == 1


def test_what_a_job_puts_in_place_of_a_shared_link_is_its_output(local_world):
    world = local_world
    world.spin("run", "--push", "--isolate", "--name", "j", "--", "sh", "-c", "rm data; mkdir data; echo 1 >data/best")
    assert world.json("clean", "--older-than", "0")["removed"] == []
    assert world.json("pull", "--job", "j")["nodes"][0]["fetched"] == ["data/best"]
    assert world.spin("run", "--from", "j", "--", "cat", "data/best").stdout == "[node0] 1\n"


def test_an_editable_install_leads_to_the_jobs_own_copy(local_world):
    world, gate = local_world, Gate(local_world)
    world.write({"src/package.py": "print('submitted')"})
    world.spin("run", "--push", "--", "python3", "-m", "venv", "--without-pip", ".venv")
    [packages] = world.workspace("node0").glob(".venv/lib/*/site-packages")
    (packages / "editable.pth").write_text(f"{world.workspace('node0')}/src")
    script = f"{gate.wait}; .venv/bin/python -c 'import package'"
    job = world.detach("--isolate", "--", "sh", "-c", script)
    world.write({"src/package.py": "print('pushed later')"})
    world.spin("push")
    gate.open()
    assert world.spin("logs", job, "--follow").stdout == "[node0] submitted\n"


def test_an_environment_that_isolation_hides_is_named_and_not_set_up_again(local_world):
    local_world.configure(setup="mkdir -p venv; touch venv/activate", activate=". venv/activate")
    local_world.spin("run", "--push", "--", "true")
    assert "does not see venv/activate" in local_world.spin("run", "--isolate", "--", "true", code=125).stderr
    assert "setup" not in local_world.spin("run", "--", "true").stderr


def test_from_takes_a_newer_push_and_says_what_it_cannot_bring(local_world):
    world = local_world
    world.write({"a": "1\n", "b": "1\n"})
    job = world.detach("--push", "--isolate", "--", "sh", "-c", "echo job | tee a b; sleep 600")
    wait_until(
        lambda: [path for path in world.workspace("node0").glob(".spin/jobs/*/b") if "job" in path.read_text()], "b"
    )
    world.write({"a": "2\n"})
    result = world.spin("run", "--push", "--all", "--from", job, "--", "cat", "a", "b")
    world.spin("stop", job)
    assert lines_of("node0", result.stdout) == ["2", "job"]
    assert "is not over" in result.stderr and "did not run on node1" in result.stderr


def test_what_was_pushed_or_shared_since_wins_over_an_earlier_jobs_outputs(local_world):
    world = local_world
    world.spin("run", "--push", "--isolate", "--name", "j", "--", "sh", "-c", "mkdir cache; touch cache/small notes")
    world.configure(shared=["cache"])
    world.write({"cache/big": "", "notes/today": ""})
    shown = world.spin("run", "--push", "--from", "j", "--", "find", "cache/", "notes", "-type", "f")
    assert lines_of("node0", shown.stdout) == ["cache/big", "notes/today"]
    assert "cache became `shared` after job" in shown.stderr


@pytest.mark.parametrize("isolate", [["--isolate"], []], ids=["isolated", "in the workspace"])
def test_from_never_writes_through_a_link_into_the_earlier_jobs_files(local_world, isolate):
    world = local_world
    first = """
        mkdir ck; echo A | tee ck/1.pt ck/2.pt ck/3.pt
        ln -s $PWD/ck/1.pt ck/last.pt; ln -s $PWD/ck latest; ln -s ../${PWD##*/}/ck/3.pt back.pt; ln -s /usr out
    """
    world.spin("run", "--push", *isolate, "--name", "a", *sh(first))
    script = "echo B | tee ck/last.pt latest/2.pt back.pt > /dev/null; cat ck/?.pt; readlink out"
    second = world.spin("run", "--from", "a", *sh(script))
    assert lines_of("node0", second.stdout) == ["B", "B", "B", "/usr"]
    assert ("was not isolated" in second.stderr) == (not isolate)
    assert lines_of("node0", world.spin("run", "--from", "a", *sh("cat ck/?.pt")).stdout) == ["A", "A", "A"]


def test_a_pushed_link_out_of_the_project_leads_to_the_same_place_and_is_no_output(local_world):
    world, beside = local_world, f"{local_world.project.name}-datasets"
    (world.project / "sets").symlink_to(f"../{beside}")
    world.spin("run", "--push", *sh(f"mkdir ../{beside}; echo there > sets/a"))
    assert world.spin("run", "--isolate", "--name", "j", "--", "cat", "sets/a").stdout == "[node0] there\n"
    assert world.json("pull", "--job", "j")["nodes"][0]["fetched"] == []

    world.spin("run", "--isolate", "--name", "replaces", *sh("rm sets; echo own > sets"))
    assert world.spin("run", "--from", "replaces", "--", "cat", "sets").stdout == "[node0] own\n"

    world.configure(shared=["sets/b.json"])
    world.spin("run", "--isolate", *sh("echo live > sets/b.json"))
    assert (world.workspace("node0") / "sets/b.json").read_text() == "live\n"


def test_a_final_slash_makes_a_shared_path_a_folder_whatever_its_name(local_world):
    local_world.configure({"shared": ["models/llama-3.1/", "vocab.json"]})
    local_world.spin("run", "--push", "--isolate", *sh("echo 1 > models/llama-3.1/a && echo 2 > vocab.json"))
    workspace = local_world.workspace("node0")
    assert [(workspace / name).read_text() for name in ("models/llama-3.1/a", "vocab.json")] == ["1\n", "2\n"]
