import os
import signal

from spin_agent.system import processes

SAVES_ON_TERM = "trap 'echo saving $TOKEN && touch saved; exit' TERM; echo up; sleep 600 & wait"


def kill_supervisor_of(world, *options, **run):
    job = world.detach(*options, "--", "sh", "-c", SAVES_ON_TERM, **run)
    world.await_log(job, "up")
    [supervisor] = world.supervisors()
    os.kill(supervisor.pid, signal.SIGKILL)
    world.spin("wait", job, code=125)
    assert (world.workspace("node0") / "saved").exists()
    return job


def test_a_job_can_still_print_and_save_when_its_supervisor_is_killed(local_world):
    job = kill_supervisor_of(local_world)
    local_world.await_log(job, "[node0] up\n[node0] saving\n")


def test_what_it_prints_then_is_not_stored_if_it_could_hold_a_secret(local_world):
    job = kill_supervisor_of(local_world, "--secret", "TOKEN", env={"TOKEN": "hunter2"})
    assert local_world.spin("logs", job).stdout == "[node0] up\n"


def test_without_proc_a_birth_is_the_same_in_every_time_zone(monkeypatch):
    monkeypatch.setattr(processes, "_HAS_PROC", False)
    births = []
    for zone in ("UTC0", "JST-9"):
        monkeypatch.setenv("TZ", zone)
        births.append(processes.birth(os.getpid())[:13])  # to the hour: Linux's ps wavers by a second
    assert births[0] == births[1]
