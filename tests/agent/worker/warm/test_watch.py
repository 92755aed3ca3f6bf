import signal

from tests.agent.worker.warm.conftest import PROBE

FOREVER = "import signal, sys; signal.signal(15, lambda *_: sys.exit('last words')); print('waiting'); signal.pause()"


def read_until(stream, text):
    lines = []
    while not lines or text not in lines[-1]:
        lines.append(stream.readline())
        assert lines[-1], f"the output ended before {text!r}: {lines}"
    return "".join(lines)


def test_each_save_runs_the_job_again(environment, gpus):
    world = environment.world
    environment.warm_up("python", "probe.py")
    world.write({"probe.py": f"{PROBE}{FOREVER}"})
    watching = world.start("run", "--watch", "--gpus", "2", "--name", "trial", "--", "python", "probe.py", stderr=-2)
    assert "warm 1" in read_until(watching.stdout, "] waiting")

    world.write({".probe.py.swp": "an editor's"})
    world.write({"probe.py": f"{PROBE}1 / 0\n"})
    failed = read_until(watching.stdout, "waiting for the next save")
    assert failed.startswith("── run 2") and failed.count("── run") == 1
    assert "ZeroDivisionError" in failed

    world.write({"probe.py": f"{PROBE}{FOREVER}"})
    assert "── run 3" in read_until(watching.stdout, "] waiting")
    watching.send_signal(signal.SIGINT)
    assert watching.wait(60) == 130
    assert not world.job_processes()
    assert [job["state"] for job in world.json("jobs")["jobs"]].count("stopped") == 2


def test_watch_refuses_to_detach(local_world):
    assert "--watch goes with neither" in local_world.spin("run", "--watch", "-d", "--", "true", code=2).stderr
