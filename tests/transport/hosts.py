"""What tests of logins share."""

from tests.sync.files import contents, noise


def check_everything_works(world, **options):
    """Push enough for the relay, run a job, and read its log."""
    world.write({"big": noise(400_000), "say.sh": 'echo "rank $SPIN_NODE_RANK"\n'})
    assert "directly" not in world.spin("push", **options).stderr
    assert contents(world.workspace(world.nodes[-1]))["big"] == noise(400_000)
    expected = [f"[{node}] rank {rank}" for rank, node in enumerate(world.nodes)]
    assert sorted(world.spin("run", "--all", "--", "sh", "say.sh", **options).stdout.splitlines()) == expected
    assert sorted(world.spin("logs", **options).stdout.splitlines()) == expected


def sshd_log(world, node):
    return (world.cluster.root / node / "log").read_text()


def logins(world, node):
    return sshd_log(world, node).count("Accepted publickey")


def prepend_ssh_config(world, text):
    """The first value that ssh finds wins."""
    config = world.cluster.ssh_config
    config.write_text(f"{text}\nHost *\n{config.read_text()}")


def errors(result):
    assert "Traceback" not in result.stderr
    return [line.removeprefix("error: ") for line in result.stderr.splitlines() if line.startswith("error: ")]
