"""The numbers in a job's output, read on the node that has it.

numbers.py    takes the numbers out of a line, which leaves its *shape*
layout.py     says what each number of a shape is, with names.py and tables.py. That is worked out once for a shape
stream.py     keeps what a line means for the next: a table's header, a traceback
collector.py  sorts the numbers into tracks (track.py), and names the series
reading.py    feeds it a job's streams, and keeps its place in them
queries.py    what the rest of the agent calls
"""
