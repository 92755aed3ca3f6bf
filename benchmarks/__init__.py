"""Spin and its peers, side by side on clusters of network namespaces. `python -m benchmarks --help` says how to run it.

To add a benchmark, write a function in a module of `groups/`: it is found by its decorator, takes the `Settings`, and
yields `Row`s. It checks every result that it times, so that a quick failure cannot pass for speed.

    @benchmark("far", repeats=5)
    def status(settings):
        '''The line that --list shows.'''
        with Lab.open(8, FAR) as lab:
            (ours,) = interleave(settings.repeats, lambda: lab.time_spin("status"))
        yield Row("status, 8 nodes, far", "s", seconds(ours), target=at_most(1))
"""
