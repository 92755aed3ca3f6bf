"""sftp_loop.py FOLDER HOST,HOST... SKIPPED...: upload the current folder, as people script it with paramiko.

It is tuned, as the usual loop waits three round trips for each file: it compresses, confirms nothing, and keeps several
files in flight to each host.
"""

import itertools
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import paramiko

CHANNELS = 8  # sshd allows ten on a connection


def connect(host):
    settings = paramiko.SSHConfig.from_path(Path.home() / ".ssh/config").lookup(host)
    client = paramiko.SSHClient()
    client.load_system_host_keys(settings["userknownhostsfile"])
    client.connect(
        settings["hostname"], username=settings["user"], key_filename=settings["identityfile"], compress=True
    )
    return client


def upload(host, destination, paths):
    def send(channel, share):
        for path in share:
            if path.is_dir():
                channel.mkdir(str(destination / path))
            else:
                channel.put(str(path), str(destination / path), confirm=False)

    with connect(host) as client, ThreadPoolExecutor(CHANNELS) as pool:
        channels = list(pool.map(lambda _: client.open_sftp(), range(CHANNELS)))
        for _, level in itertools.groupby(sorted(paths, key=depth), depth):  # a folder before what is in it
            level = list(level)
            list(pool.map(send, channels, [level[start::CHANNELS] for start in range(CHANNELS)]))


def depth(path):
    return len(path.parts)


def main(destination, hosts, *skipped):
    paths = [Path(), *(path for path in Path().rglob("*") if str(path) not in skipped)]
    hosts = hosts.split(",")
    with ThreadPoolExecutor(len(hosts)) as pool:
        list(pool.map(lambda host: upload(host, Path(destination), paths), hosts))


if __name__ == "__main__":
    main(*sys.argv[1:])
