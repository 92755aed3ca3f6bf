"""Making a job's checkpoint paths behave as if they were on a shared disk, without the script's help.

While an attempt runs, rank 0's supervisor leads:

    watch      each rank reports which files the script has finished             watcher.py
    judge      the leader finds a moment at which a save is whole on all ranks   judge.py
    capture    each rank copies what it wrote into its store of chunks           capture.py, baseline.py, store.py
    merge      the ranks' changes make the next *generation*                     generation.py
    copy       a second disk fetches each file; the generation is then *safe*    leader.py

Before every attempt, and when the job ends, restore.py gives every node the newest generation that can be had.
member.py serves the leader's requests, and service.py is all that the rest of the supervisor sees.
"""
